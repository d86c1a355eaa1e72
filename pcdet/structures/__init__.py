"""Boxes, cameras, the declarations of fields, and the geometry that every layer shares. None of it loads torch."""

from pcdet.structures.boxes import Boxes
from pcdet.structures.cameras import Camera, Detection2D
from pcdet.structures.fields import declare_field

__all__ = ["Boxes", "Camera", "Detection2D", "declare_field"]
