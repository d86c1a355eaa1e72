"""Boxes with their fields, and the geometry that every layer shares. Importing this does not load torch."""

from pcdet.structures.boxes import Boxes

__all__ = ["Boxes"]
