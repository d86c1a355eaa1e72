"""Generates the manual's reference from the code, and fits the repository's pages to MkDocs."""
