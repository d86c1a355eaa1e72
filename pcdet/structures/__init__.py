"""Boxes and their geometry."""
