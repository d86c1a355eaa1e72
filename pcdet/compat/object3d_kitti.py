"""The lines of a KITTI label file, as objects."""

from pathlib import Path

import numpy as np

from pcdet.compat.box_utils import boxes3d_to_corners3d_kitti_camera
from pcdet.datasets.kitti.preparation import difficulties
from pcdet.io.kitti_labels import KittiObjects, format_objects, parse_objects
from pcdet.io.rows import read_rows, split_rows
from pcdet.structures.geometry import Array

_IDS = {"Car": 1, "Pedestrian": 2, "Cyclist": 3, "Van": 4}
_LEVELS = ("Easy", "Moderate", "Hard", "UnKnown")


def cls_type_to_id(cls_type: str) -> int:
    return _IDS.get(cls_type, -1)


class Object3d:
    def __init__(self, line: str) -> None:
        parsed = parse_objects(split_rows(line, Path("a label line")))
        self.src, self.cls_type, values = line, str(parsed.names[0]), parsed.values[0].tolist()
        self.truncation, self.occlusion, self.alpha = values[:3]
        self.h, self.w, self.l = values[7:10]
        self.ry, self.score = values[13:]
        self.box2d, self.loc = parsed.bbox[0].astype(np.float32), parsed.location[0].astype(np.float32)
        self.cls_id, self.dis_to_cam = cls_type_to_id(self.cls_type), float(np.linalg.norm(self.loc))
        self.level = int(difficulties(parsed)[0])
        self.level_str = _LEVELS[self.level]

    def get_kitti_obj_level(self) -> int:
        return self.level

    def generate_corners3d(self) -> Array:
        """`[8, 3]` in the camera's frame."""
        return boxes3d_to_corners3d_kitti_camera(np.array([[*self.loc, self.l, self.h, self.w, self.ry]]))[0]

    def to_kitti_format(self) -> str:
        values = [
            self.truncation,
            self.occlusion,
            self.alpha,
            *self.box2d,
            self.h,
            self.w,
            self.l,
            *self.loc,
            self.ry,
            -1,
        ]
        return format_objects(KittiObjects(np.array([self.cls_type]), np.array([values]))).rstrip()


def get_objects_from_label(label_file: str | Path) -> list[Object3d]:
    return [Object3d(" ".join(row.fields)) for row in read_rows(Path(label_file))]
