"""A frame's boxes."""

from typing import NamedTuple

from pcdet.structures.geometry import Array


class FrameBoxes(NamedTuple):
    boxes: Array  # [N, 7 or more]
    names: Array  # [N] str
    scores: Array | None = None  # [N], for detections
