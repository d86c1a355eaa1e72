"""ONCE, from its download or from the files that OpenPCDet made of it."""

from pcdet.datasets.once.source import OnceSource

__all__ = ["OnceSource"]
