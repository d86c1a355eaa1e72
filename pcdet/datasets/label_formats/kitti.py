"""KITTI's labels in a user's folder: a file for each scan, or as in the tracking benchmark one for each sequence."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pcdet.datasets.kitti.camera import KittiCamera, read_camera
from pcdet.datasets.kitti.preparation import frame_camera, image_folder
from pcdet.datasets.label_formats.base import LabelFile, LabelFormat, ScanFolder, register_label_format
from pcdet.datasets.label_formats.label_cloud_settings import label_cloud_settings
from pcdet.io.kitti_labels import KittiObjects, format_objects, read_objects
from pcdet.io.kitti_tracking import parse_frame, rows_by_frame
from pcdet.io.labels.boxes import Label
from pcdet.io.labels.text import has_label_header
from pcdet.io.rows import Row, read_rows
from pcdet.io.scans import scan_name
from pcdet.structures.geometry import Array

_MIN_FIELDS = 14  # a line of plain text has about 8
_LABEL_FOLDER = re.compile(r"label_(\d|all)")
_NO_TRACK = "-1"


@register_label_format("kitti")
class KittiFormat(LabelFormat):
    """The object benchmark's lines, in the frame of a camera whose calibration is in `calib/`."""

    suffixes = (".txt", ".csv")
    _writes_track_ids = False

    def recognises(self, file: LabelFile) -> bool:
        if not is_in_kitti_layout(file.path) or label_cloud_settings(file.path.parent).file_format.startswith("kitti"):
            return False
        return has_kitti_lines(file.path) or (is_empty(file.path) and calibration_file(file.path).is_file())

    def read(self, file: LabelFile) -> list[Label]:
        objects = read_objects(file.path)
        return labels_from(objects.names, read_camera(calibration_file(file.path)).lidar_boxes(objects))

    def write(self, labels: Sequence[Label], file: LabelFile) -> str:
        boxes = np.array([label.box for label in labels], float).reshape(-1, 7)
        names = np.array([label.name for label in labels], str)
        return kitti_text(self._camera(file).objects(boxes, names, np.zeros(len(labels))))

    def _camera(self, file: LabelFile) -> KittiCamera:
        images = image_folder(file.path.parent.parent)
        return frame_camera(calibration_file(file.path), images / f"{file.path.stem}.png")


@register_label_format("kitti_tracking")
class KittiTrackingFormat(LabelFormat):
    """`label_02/0006.txt` for `velodyne/0006/`. A frame's number and a track id come before the usual fields."""

    def find(self, folder: ScanFolder) -> Mapping[Path, Path]:
        for name in ("label_02", "label_2", "labels", "label"):
            if found := folder.file_above(f"{name}/{folder.path.name}.txt"):
                return found
        return {}

    def recognises(self, file: LabelFile) -> bool:
        return has_kitti_lines(file.path) or is_empty(file.path)

    def read_recording(self, file: LabelFile) -> dict[Path, list[Label]]:
        rows_of_frame = rows_by_frame(file.path)
        camera = read_camera(calibration_file(file.path))
        return {scan: _tracked_labels(rows_of_frame[int(scan_name(scan))], camera) for scan in file.scans}

    def _camera(self, file: LabelFile) -> KittiCamera:
        images = file.path.parent.parent / "image_02" / file.path.stem
        return frame_camera(calibration_file(file.path), images / f"{scan_name(file.scans[0])}.png")


def _tracked_labels(rows: Sequence[Row], camera: KittiCamera) -> list[Label]:
    objects = parse_frame(rows)
    labels = []
    for label, row in zip(labels_from(objects.names, camera.lidar_boxes(objects)), rows, strict=True):
        if row.fields[1] != _NO_TRACK:
            label = label._replace(track_id=row.fields[1])
        labels.append(label)
    return labels


def calibration_file(label_file: Path) -> Path:
    """Where the calibration of a label file belongs."""
    return label_file.absolute().parent.parent / "calib" / f"{label_file.stem}.txt"


def is_in_kitti_layout(label_file: Path) -> bool:
    """Whether the file has a calibration, or is in a folder whose files need one."""
    return _LABEL_FOLDER.fullmatch(label_file.parent.name) is not None or calibration_file(label_file).is_file()


def has_kitti_lines(path: Path) -> bool:
    """Long lines give KITTI's format away, unless a header explains them."""
    first_rows = itertools.islice(read_rows(path), 2)
    return any(len(row.fields) >= _MIN_FIELDS for row in first_rows) and not has_label_header(path)


def is_empty(path: Path) -> bool:
    """Whether a text file has nothing but blank lines and comments."""
    return next(read_rows(path), None) is None


def labels_from(names: Array, boxes: Array) -> list[Label]:
    """Pair names `[N]` with boxes `[N, 7]`."""
    return list(map(Label, names.tolist(), boxes.tolist()))


def kitti_text(objects: KittiObjects) -> str:
    """The text of a label file. Other programs split its lines at blanks, so those in a name become underscores."""
    names = [re.sub(r"[\s,;]", "_", name) for name in objects.names.tolist()]
    return format_objects(KittiObjects(np.array(names, str), objects.values))
