"""One frame on its way from the disk to a batch."""

import dataclasses
from collections.abc import Mapping, Sequence, Sized
from typing import Any, cast

import numpy as np

from pcdet.datasets.scene_fields import SceneFields
from pcdet.ops import Voxels
from pcdet.structures.boxes import Boxes
from pcdet.structures.cameras import Camera
from pcdet.structures.fields import Per, declaration_of
from pcdet.structures.geometry import Array


@dataclasses.dataclass(frozen=True)
class Scene:
    """A frame's points and labels, in metres and radians, in the LiDAR frame.

    A step returns a new scene, and leaves the arrays of the one that it was given as they are.

    A scene can carry extra fields, such as point labels, track ids or poses. Each is declared once with
    `pcdet.structures.declare_field`, and the methods below keep it aligned with the points and boxes.

    ```python
    declare_field("point_labels", per="point", fill=-1)

    scene = scene.replace(point_labels=labels)
    ahead = scene.keep_points(scene.points[:, 0] > 0)
    print(ahead.fields["point_labels"])
    ```

    Attributes:
        frame_id: The frame's name in its data set.
        points: `[N, C]` float32: x, y, z, then the other features.
        boxes: `[M, 7]` float32, or `[M, 9]` with velocities in metres per second.
        names: `[M]` class names.
        ground: `[4]`: the road is the plane a x + b y + c z + d = 0. Moving the scene updates it.
        image_from_lidar: `[3, 4]`: the matrix of the first of `cameras`. Given alone, it makes a camera with no image.
        voxels: What the voxel step made of the points.
        fields: The extra fields by name, read-only.
        cameras: Any number, each with its image and its matrix. Every step keeps those true.

    Raises:
        ValueError: If the names or a field do not have one row for each point, box or voxel.
        ConfigError: If a field is not declared.
    """

    frame_id: str
    points: Array
    boxes: Array
    names: Array
    ground: Array | None = None
    image_from_lidar: Array | None = None
    voxels: Voxels | None = None
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    cameras: tuple[Camera, ...] = ()

    def __post_init__(self) -> None:
        cameras = _with_first_matrix(tuple(self.cameras), self.image_from_lidar)
        object.__setattr__(self, "cameras", cameras)
        if cameras:
            object.__setattr__(self, "image_from_lidar", cameras[0].image_from_lidar)
        if len(self.boxes) != len(self.names):
            raise ValueError(f"a scene has {len(self.boxes)} boxes, but {len(self.names)} names")
        rows: dict[Per, Sized | None] = {"point": self.points, "box": self.boxes, "voxel": None}
        if self.voxels is not None:
            rows["voxel"] = self.voxels.coords
        object.__setattr__(self, "fields", SceneFields.aligned(self.fields, rows))

    @property
    def gt_boxes(self) -> Boxes[Array]:
        """The boxes, with their `names` and every per-box field."""
        return Boxes(self.boxes, names=self.names, **self._fields.per("box"))

    def replace(self, **changes: Any) -> "Scene":
        """Change attributes, and add, change or remove extra fields.

        Args:
            **changes: New values by name. None removes an extra field.

        Returns:
            A new scene, which shares everything else with this one.

        Raises:
            ValueError: If the points, boxes or voxels are replaced without the extra fields that have a row for each.
                Nothing could tell whether the rows are still the same; `replace_values` says that they are.
        """
        attributes = {name: value for name, value in changes.items() if name in _ATTRIBUTES}
        field_changes = {name: value for name, value in changes.items() if name not in _ATTRIBUTES}
        if "cameras" in attributes:
            attributes.setdefault("image_from_lidar", None)
        elif attributes.get("image_from_lidar", ...) is None:
            attributes["cameras"] = ()
        if field_changes:
            if "fields" in attributes:
                raise TypeError("give `replace` either all `fields` or single ones, not both")
            attributes["fields"] = self._fields.updated(field_changes)
        return dataclasses.replace(self, **attributes)

    def replace_values(self, **changes: Any) -> "Scene":
        """Like `replace`, for points and boxes that have moved or changed their features, but are in the same rows.

        Args:
            **changes: As for `replace`.

        Returns:
            A new scene, in which the extra fields that were not given are as they were.
        """
        same_rows = self._fields.per("point") | self._fields.per("box")
        return self.replace(**(same_rows | changes))

    def keep_points(self, kept: Array) -> "Scene":
        """Drop points, with their rows of the per-point fields.

        Args:
            kept: `[N]` bool.

        Returns:
            A new scene.
        """
        arrays = {"points": self.points, **self._fields.per("point")}
        return self.replace(**{name: values.compress(kept, axis=0) for name, values in arrays.items()})

    def keep_finite_points(self) -> "Scene":
        """Drop the points that have a NaN or an infinity in any column.

        Returns:
            A new scene, or this one if every point is finite.
        """
        finite = np.isfinite(self.points)
        if finite.all():
            return self
        return self.keep_points(np.all(finite, axis=1))

    def take_points(self, rows: Array) -> "Scene":
        """Reorder, sample or repeat points, with their rows of the per-point fields.

        Args:
            rows: `[K]` indices of points.

        Returns:
            A new scene with K points.

        Raises:
            TypeError: If `rows` is a mask.
        """
        if np.asarray(rows).dtype == bool:  # numpy would take rows 0 and 1
            raise TypeError("`take_points` takes indices; give a mask to `keep_points`")
        arrays = {"points": self.points, **self._fields.per("point")}
        return self.replace(**{name: values.take(rows, axis=0) for name, values in arrays.items()})

    def add_points(self, points: Array, **fields: Array) -> "Scene":
        """Put points before the scene's own, where the caps of the voxel step cannot drop them.

        Args:
            points: `[K, C]`.
            **fields: `[K, ...]` rows for per-point fields. The others get their declared fill value.

        Returns:
            A new scene with K more points.

        Raises:
            ConfigError: If a field is neither given nor has a fill value.
        """
        existing = self._fields.per("point")
        added = _new_rows(existing, fields, len(points), "a step adds points")
        joined = {name: np.concatenate([added[name], values]) for name, values in existing.items()}
        return self.replace(points=np.concatenate([points, self.points]), **joined)

    def keep_boxes(self, kept: Array) -> "Scene":
        """Drop or reorder boxes, with their names and their rows of the per-box fields.

        Args:
            kept: `[M]` bool, or indices.

        Returns:
            A new scene.
        """
        arrays = {"boxes": self.boxes, "names": self.names, **self._fields.per("box")}
        return self.replace(**{name: values[kept] for name, values in arrays.items()})

    def add_boxes(self, boxes: Boxes[Array]) -> "Scene":
        """Put boxes after the scene's own.

        Args:
            boxes: With `names`, and any of the scene's per-box fields. The others get their declared fill value.

        Returns:
            A new scene.

        Raises:
            ConfigError: If a field is neither given nor has a fill value.
        """
        existing = self.gt_boxes
        added = _new_rows(self._fields.per("box"), boxes.replace(names=None).fields, len(boxes), "a step adds boxes")
        joined = Boxes.concatenate([existing, boxes.replace(**added)])
        return self.replace(boxes=joined.boxes, **joined.fields)

    def boxes_with_classes(self, class_names: Sequence[str]) -> Array:
        """The boxes as a batch has them.

        Args:
            class_names: They must include every name in the scene.

        Returns:
            `[M, 8]` or `[M, 10]`: each box, then its class counted from 1.
        """
        classes = np.array([class_names.index(name) + 1 for name in self.names], np.float32)
        return np.column_stack([self.boxes, classes])

    def fields_lost_since(self, earlier: "Scene") -> list[str]:
        """Find what a step forgot when it built a new scene.

        Args:
            earlier: The scene that the step was given.

        Returns:
            Its extra fields that this scene lacks, though `replace` did not remove them.
        """
        return [name for name in earlier.fields if name not in self.fields and name not in self._fields.removed]

    @property
    def _fields(self) -> SceneFields:
        return cast(SceneFields, self.fields)


_ATTRIBUTES = frozenset(attribute.name for attribute in dataclasses.fields(Scene))


def _with_first_matrix(cameras: tuple[Camera, ...], matrix: Array | None) -> tuple[Camera, ...]:
    """The cameras, after a scene was given `matrix` as its `image_from_lidar`."""
    if matrix is None:
        return cameras
    if not cameras:
        return (Camera(matrix),)
    if np.array_equal(matrix, cameras[0].image_from_lidar):
        return cameras
    if len(cameras) > 1 or cameras[0].lifted is not None:
        raise ValueError("a scene's `image_from_lidar` was replaced without the rest of `cameras`; use `Camera.moved`")
    return (cameras[0].replace(image_from_lidar=matrix),)


def _new_rows(existing: Mapping[str, Array], given: Mapping[str, Array], count: int, purpose: str) -> dict[str, Array]:
    """`count` further rows for each existing field: those that are given, or else the field's fill value."""
    unknown = sorted(given.keys() - existing.keys())
    if unknown:
        raise ValueError(f"{purpose} with the fields {unknown}, which those of the scene lack; add them with `replace`")
    rows = dict(given)
    for name, values in existing.items():
        if name not in given:
            rows[name] = declaration_of(name).filled((count, *values.shape[1:]), values.dtype, purpose)
    return rows


def has_images(scene: Scene) -> bool:
    """Whether the scene has cameras, and their images have been read."""
    return bool(scene.cameras) and all(isinstance(camera.image, np.ndarray) for camera in scene.cameras)


def within(xyz: Array, point_range: tuple[float, ...], axes: int = 3) -> Array:
    """Which rows of `xyz: [N, 3 or more]` are in the range, ends included, along the first `axes` axes."""
    inside = np.ones(len(xyz), bool)
    for axis in range(axes):
        inside &= (xyz[:, axis] >= point_range[axis]) & (xyz[:, axis] <= point_range[axis + 3])
    return inside


def finite_points(points: Array) -> Array:
    """The rows without a NaN or an infinity. If that is all of them, nothing is copied."""
    finite = np.isfinite(points)
    if finite.all():
        return points
    return points[finite.all(axis=1)]
