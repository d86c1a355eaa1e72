"""Boxes, the declarations of fields, and the geometry that every layer shares. Importing this does not load torch."""

from pcdet.structures.boxes import Boxes
from pcdet.structures.fields import declare_field

__all__ = ["Boxes", "declare_field"]
