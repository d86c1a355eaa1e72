"""MMDetection3D's info files, such as `custom_infos_train.pkl`, in the form that it has had since version 1.1.

They do not say what a box's numbers mean: the class of each data set knows that. So there are three formats, and the
name in `metainfo` chooses among them where it is a known one.
"""

from abc import abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar

import numpy as np

from pcdet.datasets.kitti.camera import UNKNOWN_IMAGE_SIZE, KittiCamera
from pcdet.datasets.label_formats.base import JsonObject, LabelFile, LabelFormat, ScanFolder, register_label_format
from pcdet.errors import DataError
from pcdet.io.documents import expecting
from pcdet.io.kitti_labels import KittiObjects
from pcdet.io.labels.boxes import Label, check_box_count
from pcdet.io.pickles import read_pickle
from pcdet.structures.geometry import Array

_MEANING_BY_DATA_SET = {"kitti": "camera"} | dict.fromkeys(
    ("nuscenes", "lyft", "sunrgbd", "scannet", "s3dis"), "centre"
)
_LABELLED_CAMERAS = ("CAM2", "CAM_FRONT", "CAM0")

_Parts = tuple[str, ...]  # of a path


class _InfoFormat(LabelFormat):
    meaning: ClassVar[str]

    def find(self, folder: ScanFolder) -> Mapping[Path, Path]:
        if folder.path.parent.name == "testing":  # whose scans have the same names as the labelled ones
            return {}
        found: dict[Path, Path] = {}
        for ancestor in folder.ancestors:
            # `train` and `val` come before `trainval`, which repeats them.
            for path in sorted(ancestor.glob("*_infos_*.pkl"), key=lambda path: (len(path.name), path.name)):
                listed = _labelled_scans(path, path.stat().st_mtime_ns)
                found = {scan: path for scan in folder.scans if _listed_as(scan, listed)} | found
        return found

    def recognises(self, file: LabelFile) -> bool:
        data_set = str(file.pickle["metainfo"].get("dataset")).lower()
        return _MEANING_BY_DATA_SET.get(data_set, self.meaning) == self.meaning

    def read_recording(self, file: LabelFile) -> dict[Path, list[Label]]:
        class_names = _class_names(file.pickle["metainfo"])
        frames = _labelled_frames(file.pickle)
        labels = {}
        for scan in file.scans:
            frame = frames[_listed_as(scan, frames)]
            check_box_count(len(frame["instances"]), file.path)
            instances = [instance for instance in frame["instances"] if instance["bbox_label_3d"] >= 0]
            stored = np.zeros((len(instances), 7))
            for row, instance in zip(stored, instances, strict=True):
                values = instance["bbox_3d"]
                row[:6] = values[:6]
                if len(values) > 6:  # indoor sets have no heading
                    row[6] = values[6]
            names = [class_names[instance["bbox_label_3d"]] for instance in instances]
            labels[scan] = list(map(Label, names, self._boxes(stored, frame).tolist()))
        return labels

    @abstractmethod
    def _boxes(self, stored: Array, frame: JsonObject) -> Array:
        """Convert the values `[N, 7]` of `bbox_3d` to boxes."""


@register_label_format("mmdet3d")
class CentreInfoFormat(_InfoFormat):
    """Boxes like pcdet's, as for nuScenes."""

    meaning = "centre"

    def _boxes(self, stored: Array, frame: JsonObject) -> Array:
        return stored


@register_label_format("mmdet3d_bottom")
class BottomInfoFormat(_InfoFormat):
    """Boxes with the centre of their bottom face, as `LiDARInstance3DBoxes` takes them by default."""

    meaning = "bottom"

    def _boxes(self, stored: Array, frame: JsonObject) -> Array:
        boxes = stored.copy()
        boxes[:, 2] += boxes[:, 5] / 2
        return boxes


@register_label_format("mmdet3d_camera")
class CameraInfoFormat(_InfoFormat):
    """Boxes in a camera's frame, as for KITTI: the location, then length, height and width, then rotation_y."""

    meaning = "camera"

    def _boxes(self, stored: Array, frame: JsonObject) -> Array:
        images = frame["images"]
        name = next((name for name in _LABELLED_CAMERAS if name in images), _LABELLED_CAMERAS[0])
        camera_from_lidar = np.array(images[name]["lidar2cam"], float).reshape(4, 4)
        camera = KittiCamera(camera_from_lidar, np.eye(3, 4), np.array(UNKNOWN_IMAGE_SIZE))
        values = np.zeros((len(stored), 15))
        values[:, 7:14] = stored[:, [4, 5, 3, 0, 1, 2, 6]]
        return camera.lidar_boxes(KittiObjects(np.full(len(stored), ""), values), np.float64)


@lru_cache(maxsize=8)
def _labelled_scans(path: Path, modified: int) -> dict[_Parts, None]:
    """The scans that a file labels; none if it is OpenPCDet's. It is loaded once, however many folders ask."""
    content = read_pickle(path)
    if isinstance(content, dict) and "infos" in content:
        fix = "convert it with MMDetection3D's tools/dataset_converters/update_infos_to_v2.py"
        raise DataError("the info file is from before MMDetection3D 1.1", path=path, fix=fix)
    if not isinstance(content, dict) or "data_list" not in content:
        return {}
    with expecting("an info file of MMDetection3D", path):
        return dict.fromkeys(_labelled_frames(content))


def _labelled_frames(content: JsonObject) -> dict[_Parts, JsonObject]:
    """By the last two parts of their scans' paths. A test split's frames have no labels."""
    frames = [frame for frame in content["data_list"] if "instances" in frame]
    if not any(frame["instances"] for frame in frames):
        return {}
    return {PureWindowsPath(frame["lidar_points"]["lidar_path"]).parts[-2:]: frame for frame in frames}


def _listed_as(scan: Path, listed: Mapping[_Parts, Any]) -> _Parts:
    """A scan is listed with its folder or without. The result is empty if it is not."""
    return next((parts for parts in (scan.parts[-2:], scan.parts[-1:]) if parts in listed), ())


def _class_names(metainfo: JsonObject) -> dict[int, str]:
    if "categories" in metainfo:
        return {number: str(name) for name, number in metainfo["categories"].items()}
    return dict(enumerate(map(str, metainfo["classes"])))
