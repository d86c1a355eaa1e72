"""File formats: scans, labels, checkpoints and restricted pickles, and writes that are atomic.

A reader takes a path and returns arrays. Whatever is wrong with a file becomes a `PcdetError` that names it. No reader
trusts a header with an allocation, and none runs code from a file.
"""
