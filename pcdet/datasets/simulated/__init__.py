"""Simulated street scenes, for the demo and for tests.

`street` makes a scene of boxes, `lidar` scans it, and each `..._layout` writes such scans as one kind of data set.
"""
