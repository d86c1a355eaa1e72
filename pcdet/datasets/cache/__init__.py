"""Prepared data on disk, and the object database of ground-truth sampling."""
