"""LiDAR 3D detection training. `docs/python.md` lists the public names; everything else is private."""

__version__ = "0.2.0"
