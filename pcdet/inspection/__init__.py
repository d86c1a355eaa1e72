"""Checks before training, and pictures."""
