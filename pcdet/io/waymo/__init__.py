"""Waymo's files: records, and the messages in them."""
