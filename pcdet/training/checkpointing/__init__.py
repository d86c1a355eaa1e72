"""Saving a run, resuming it, and taking it back to a healthy state."""
