"""How pcdet 0.1 read a label file. Its configs state no format, and were fitted to that reading."""

from typing import NamedTuple

from pcdet.datasets.kitti.camera import KittiCamera
from pcdet.datasets.label_formats.base import LabelFile, read_xyz
from pcdet.datasets.label_formats.kitti import calibration_file
from pcdet.datasets.label_formats.sustech import sustech_records
from pcdet.datasets.label_formats.tracklets import has_gaps

_NOTABLE_TILT = 0.3  # radians; a smaller one hardly changes a heading


class EarlierReading(NamedTuple):
    """The format that a file was taken for, and what else was misread in it, if anything."""

    format: str
    misreading: str = ""


def earlier_reading(file: LabelFile, name: str, camera: KittiCamera | None) -> EarlierReading | None:
    """Tell how a file in the format `name` was read. The result is None if it was not."""
    if name.endswith("_tracklets"):
        return _tracklet_reading(file, name)
    if name == "cvat_supervisely":
        return EarlierReading("supervisely")
    if name.startswith("labelcloud_kitti"):
        if calibration_file(file.path).is_file():
            return EarlierReading("kitti")
        return EarlierReading("labelcloud_kitti_untransformed")
    if name == "sustechpoints" and _has_tilted_boxes(file):
        return EarlierReading(name, "gave tilted or overturned boxes a wrong heading")
    if name == "kitti" and camera is not None and camera.is_turned:
        return EarlierReading(name, "ignored the camera's rotation in the headings")
    if name == "kitti" and file.path.parent.name == "label_all" and file.path.parent.with_name("label_0").is_dir():
        return EarlierReading(name, "read label_0 in place of label_all")
    return None


def _tracklet_reading(file: LabelFile, name: str) -> EarlierReading:
    earlier_format = "kitti_tracklets"
    if file.scans[0].suffix.lower() == ".pcd":
        earlier_format = "datumaro_tracklets"
    if name != "kitti_tracklets" and has_gaps(file):
        return EarlierReading(earlier_format, "took the poses that fill gaps in tracks for objects")
    return EarlierReading(earlier_format)


def _has_tilted_boxes(file: LabelFile) -> bool:
    tilts = [angle for record in sustech_records(file.json) for angle in read_xyz(record["psr"]["rotation"])[:2]]
    return any(abs(angle) > _NOTABLE_TILT for angle in tilts)
