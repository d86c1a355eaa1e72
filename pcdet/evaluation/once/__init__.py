"""The benchmark of ONCE: its metric, its files, and the scorer that applies them."""
