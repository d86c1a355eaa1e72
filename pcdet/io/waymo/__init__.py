"""Waymo's files: records, their messages, and range images."""
