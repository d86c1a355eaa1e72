"""Augmentations and processors: the steps that map one scene to another."""
