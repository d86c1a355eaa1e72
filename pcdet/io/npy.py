"""What numpy raises for a damaged `.npy` file."""

import tokenize

# Its header is parsed as a Python literal.
NPY_ERRORS = (ValueError, EOFError, OverflowError, SyntaxError, TypeError, tokenize.TokenError)
