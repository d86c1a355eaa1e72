"""One frame on its way from the disk to a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pcdet.ops import Voxels
from pcdet.structures.geometry import Array


@dataclass(frozen=True)
class Scene:
    """Metres and radians, in the LiDAR frame. Steps return a new scene and leave these arrays as they are."""

    frame_id: str
    points: Array  # [N, C] float32: x, y, z, then the other features
    boxes: Array  # [M, 7] float32, or [M, 9] with velocities in metres per second
    names: Array  # [M] str
    ground: Array | None = None  # [4]: the road is a x + b y + c z + d = 0
    image_from_lidar: Array | None = None  # [3, 4]: to pixels times depth, and depth. Moving the scene updates it
    voxels: Voxels | None = None

    def __post_init__(self) -> None:
        if len(self.boxes) != len(self.names):
            raise ValueError(f"a scene has {len(self.boxes)} boxes, but {len(self.names)} names")

    def replace(self, **changes: Any) -> "Scene":
        return replace(self, **changes)

    def boxes_with_classes(self, class_names: Sequence[str]) -> Array:
        """With a last column: the class, counted from 1."""
        return np.column_stack([self.boxes, np.array([class_names.index(name) + 1 for name in self.names], np.float32)])

    def keep_boxes(self, kept: Array) -> "Scene":
        return self.replace(boxes=self.boxes[kept], names=self.names[kept])

    def keep_points(self, kept: Array) -> "Scene":
        """`kept: [N]` bool."""
        return self.replace(points=self.points.compress(kept, axis=0))


def within(xyz: Array, point_range: tuple[float, ...], axes: int = 3) -> Array:
    """Which rows of `xyz: [N, 3 or more]` are in the range, ends included, along the first `axes` axes."""
    inside = np.ones(len(xyz), bool)
    for axis in range(axes):
        inside &= (xyz[:, axis] >= point_range[axis]) & (xyz[:, axis] <= point_range[axis + 3])
    return inside


def finite_points(points: Array) -> Array:
    """The rows without a NaN or an infinity."""
    finite = np.isfinite(points)
    return points if finite.all() else points[finite.all(1)]
