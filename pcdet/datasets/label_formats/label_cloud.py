"""labelCloud's five formats. Two of them have changed between its versions, which makes seven."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from pcdet.datasets.kitti.camera import read_camera
from pcdet.datasets.label_formats.base import (
    JsonObject,
    LabelFile,
    LabelFormat,
    json_text,
    read_xyz,
    register_label_format,
    text_of,
    xyz,
)
from pcdet.datasets.label_formats.kitti import (
    calibration_file,
    has_kitti_lines,
    is_empty,
    is_in_kitti_layout,
    kitti_text,
    labels_from,
)
from pcdet.datasets.label_formats.label_cloud_settings import label_cloud_settings
from pcdet.datasets.label_formats.upright import euler_box, upright_box
from pcdet.errors import DataError
from pcdet.io.kitti_labels import KittiObjects, read_objects
from pcdet.io.labels.boxes import Label
from pcdet.structures.geometry import Array, footprints, transform_points, wrap_angle

_SIZES = ("length", "width", "height")
_LARGEST_RADIANS = 2 * math.pi + 0.01  # with room for rounding
_ASSUMED_SENSOR_HEIGHT = 2.3  # metres, by labelCloud before it read calibrations
_SIZES_REORDERED_IN = (1, 1)


class _JsonFormat(LabelFormat):
    suffixes = (".json",)
    family = "labelcloud"
    setting: ClassVar[str]

    def read(self, file: LabelFile) -> Iterator[Label]:
        for record in file.json["objects"]:
            yield Label(text_of(record["name"]), self._read_box(record, file), text_of(record.get("track_id", "")))

    def write(self, labels: Sequence[Label], file: LabelFile) -> str:
        [scan] = file.scans
        records = [{"name": label.name, **self._box_keys(label.box)} for label in labels]
        for record, label in zip(records, labels, strict=True):
            if label.track_id:  # labelCloud itself passes over the key
                record["track_id"] = label.track_id
        return json_text({"folder": scan.parent.name, "filename": scan.name, "path": str(scan), "objects": records})

    def _is_stated_in(self, folder: Path) -> bool:
        return label_cloud_settings(folder).file_format == self.setting

    def _has_objects_with(self, key: str, file: LabelFile) -> bool:
        if not isinstance(file.json, dict) or "objects" not in file.json or "figures" in file.json:
            return False
        return all(key in record for record in file.json["objects"][:1])

    @abstractmethod
    def _read_box(self, record: JsonObject, file: LabelFile) -> list[float]: ...

    @abstractmethod
    def _box_keys(self, box: Sequence[float]) -> JsonObject: ...


class _CentroidFormat(_JsonFormat):
    def recognises(self, file: LabelFile) -> bool:
        if not self._has_objects_with("centroid", file):
            return False
        stated = label_cloud_settings(file.path.parent).file_format
        return stated == self.setting or not stated.startswith("centroid")

    def _read_box(self, record: JsonObject, file: LabelFile) -> list[float]:
        size = [float(record["dimensions"][key]) for key in _SIZES]
        angles = [self._radians(angle, file) for angle in read_xyz(record["rotations"])]
        return euler_box(read_xyz(record["centroid"]), size, angles, "ZYX")

    def _box_keys(self, box: Sequence[float]) -> JsonObject:
        return {
            "centroid": xyz(*box[:3]),
            "dimensions": dict(zip(_SIZES, box[3:6], strict=True)),
            "rotations": xyz(0, 0, self._stored_angle(box[6])),
        }

    @abstractmethod
    def _radians(self, stored_angle: float, file: LabelFile) -> float: ...

    @abstractmethod
    def _stored_angle(self, radians: float) -> float: ...


@register_label_format("labelcloud_centroid_abs")
class CentroidDegreesFormat(_CentroidFormat):
    """A centre, a size, and angles in degrees from 0 to 360."""

    setting = "centroid_abs"

    def _radians(self, stored_angle: float, file: LabelFile) -> float:
        return math.radians(stored_angle)

    def _stored_angle(self, radians: float) -> float:
        return math.degrees(radians) % 360


@register_label_format("labelcloud_centroid_rel")
class CentroidRadiansFormat(_CentroidFormat):
    """A centre, a size, and angles in radians from -pi to pi."""

    setting = "centroid_rel"

    def _radians(self, stored_angle: float, file: LabelFile) -> float:
        if abs(stored_angle) > _LARGEST_RADIANS:
            problem = f"an angle is {stored_angle:g}, but the format centroid_rel has radians"
            raise DataError(problem, path=file.path, fix="convert the file's angles, or correct the format")
        return stored_angle

    def _stored_angle(self, radians: float) -> float:
        return wrap_angle(radians)


@register_label_format("labelcloud_vertices")
class VerticesFormat(_JsonFormat):
    """Eight corners: round the bottom face, from its corner at -x, -y to that at -x, +y and on; then round the top."""

    setting = "vertices"

    def recognises(self, file: LabelFile) -> bool:
        return self._has_objects_with("vertices", file)

    def _read_box(self, record: JsonObject, file: LabelFile) -> list[float]:
        corners = np.array(record["vertices"], float).reshape(8, 3)
        edges = corners[[3, 1, 4]] - corners[0]  # along the length, the width and the height
        size = np.linalg.norm(edges, axis=1)
        return upright_box(corners.mean(axis=0).tolist(), size.tolist(), edges.T / size)

    def _box_keys(self, box: Sequence[float]) -> JsonObject:
        outline = footprints(np.array([box], float))[0, [2, 1, 0, 3]].tolist()
        levels = (box[2] - box[5] / 2, box[2] + box[5] / 2)
        return {"vertices": [[x, y, z] for z in levels for x, y in outline]}


class _KittiLinesFormat(LabelFormat):
    """KITTI's lines, whose sizes, location and rotation_y have meanings of labelCloud's own."""

    suffixes = (".txt", ".csv")
    family = "labelcloud"
    _writes_track_ids = False
    setting: ClassVar[str]

    def recognises(self, file: LabelFile) -> bool:
        if not has_kitti_lines(file.path) and not is_empty(file.path):
            return False
        folder = file.path.parent
        if label_cloud_settings(folder).file_format.startswith("kitti"):
            return self._is_stated_in(folder)
        return not is_in_kitti_layout(file.path) and self._fits(folder, version=())

    def read(self, file: LabelFile) -> list[Label]:
        objects = read_objects(file.path)
        return labels_from(objects.names, self._boxes(objects, file))

    def write(self, labels: Sequence[Label], file: LabelFile) -> str:
        boxes = np.array([label.box for label in labels], float).reshape(-1, 7)
        values = np.zeros((len(labels), 15))
        values[:, 7:14] = self._stored(boxes, file)
        return kitti_text(KittiObjects(np.array([label.name for label in labels], str), values))

    def _is_stated_in(self, folder: Path) -> bool:
        stated, version = label_cloud_settings(folder)
        return stated == self.setting and self._fits(folder, version)

    @abstractmethod
    def _fits(self, folder: Path, version: tuple[int, ...]) -> bool:
        """Whether that version of labelCloud, which may be unknown, would write this format into the folder."""

    @abstractmethod
    def _boxes(self, objects: KittiObjects, file: LabelFile) -> Array:
        """`[N, 7]` in the scan's coordinates."""

    @abstractmethod
    def _stored(self, boxes: Array, file: LabelFile) -> Array:
        """`[N, 7]`: the last seven numbers of each line."""


@register_label_format("labelcloud_kitti_untransformed")
class UntransformedFormat(_KittiLinesFormat):
    """Height, width and length, then the centre and the heading in the scan's own coordinates."""

    setting = "kitti_untransformed"
    size_columns: ClassVar[list[int]] = [5, 4, 3]  # of a box, in the order of the file

    def _fits(self, folder: Path, version: tuple[int, ...]) -> bool:
        return not version or version >= _SIZES_REORDERED_IN

    def _boxes(self, objects: KittiObjects, file: LabelFile) -> Array:
        boxes = np.empty((len(objects), 7))
        boxes[:, [*self.size_columns, 0, 1, 2, 6]] = objects.values[:, 7:14]
        return boxes

    def _stored(self, boxes: Array, file: LabelFile) -> Array:
        return boxes[:, [*self.size_columns, 0, 1, 2, 6]]


@register_label_format("labelcloud_kitti_untransformed_lwh")
class EarlyUntransformedFormat(UntransformedFormat):
    """The same before labelCloud 1.1.0, with length, width and height."""

    size_columns: ClassVar[list[int]] = [3, 4, 5]

    def _fits(self, folder: Path, version: tuple[int, ...]) -> bool:
        return version < _SIZES_REORDERED_IN


@register_label_format("labelcloud_kitti")
class CalibratedFormat(_KittiLinesFormat):
    """KITTI's location, through the calibration. rotation_y is pi/2 - heading, which is half a turn from KITTI's.

    A line that has a box in the image came from KITTI and went through labelCloud unchanged, so it keeps its meaning.
    """

    setting = "kitti"

    def _fits(self, folder: Path, version: tuple[int, ...]) -> bool:
        return (folder.absolute().parent / "calib").is_dir() or version >= _SIZES_REORDERED_IN

    def _boxes(self, objects: KittiObjects, file: LabelFile) -> Array:
        boxes = read_camera(calibration_file(file.path)).lidar_boxes(objects, np.float64)
        is_new = ~objects.bbox.any(axis=1)
        boxes[is_new, 6] = wrap_angle(math.pi / 2 - objects.rotation_y[is_new])
        return boxes

    def _stored(self, boxes: Array, file: LabelFile) -> Array:
        camera = read_camera(calibration_file(file.path))
        bottom_centres = boxes[:, :3] - boxes[:, 5:6] * [0, 0, 0.5]
        location = transform_points(camera.camera_from_lidar, bottom_centres)
        return np.column_stack([boxes[:, [5, 4, 3]], location, math.pi / 2 - boxes[:, 6]])


@register_label_format("labelcloud_kitti_uncalibrated")
class UncalibratedFormat(_KittiLinesFormat):
    """`kitti` in early versions, which read no calibration: the location is -y, z + 2.3 and x of the centre."""

    setting = "kitti"

    def _fits(self, folder: Path, version: tuple[int, ...]) -> bool:
        return not (folder.absolute().parent / "calib").is_dir() and version < _SIZES_REORDERED_IN

    def _boxes(self, objects: KittiObjects, file: LabelFile) -> Array:
        height, width, length, right, up, ahead, rotation_y = objects.values[:, 7:14].T
        heading = wrap_angle(math.pi / 2 - rotation_y)
        return np.column_stack([ahead, -right, up - _ASSUMED_SENSOR_HEIGHT, length, width, height, heading])

    def _stored(self, boxes: Array, file: LabelFile) -> Array:
        x, y, z, length, width, height, heading = boxes.T
        return np.column_stack([height, width, length, -y, z + _ASSUMED_SENSOR_HEIGHT, x, math.pi / 2 - heading])
