"""Gives each object the same id in every scan of a recording."""
