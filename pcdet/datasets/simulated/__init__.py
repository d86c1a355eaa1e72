"""Simulated street scenes, for the demo and for tests.

`street` makes a scene of boxes, `lidar` scans it, `rendering` takes pictures of it, and each `..._layout` writes
those as one kind of data set.
"""
