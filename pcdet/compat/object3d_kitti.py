"""The lines of a KITTI label file, as OpenPCDet's objects."""

from pathlib import Path

import numpy as np

from pcdet.compat.box_utils import boxes3d_to_corners3d_kitti_camera
from pcdet.datasets.kitti.preparation import difficulties
from pcdet.io.kitti_labels import KittiObjects, format_objects, parse_objects
from pcdet.io.rows import read_rows, split_rows
from pcdet.structures.geometry import Array

_CLASS_IDS = {"Car": 1, "Pedestrian": 2, "Cyclist": 3, "Van": 4}
_LEVEL_NAMES = {0: "Easy", 1: "Moderate", 2: "Hard", -1: "UnKnown"}


def cls_type_to_id(cls_type: str) -> int:
    """Number a class as OpenPCDet does.

    Args:
        cls_type: One of KITTI's class names.

    Returns:
        1 for Car, 2 for Pedestrian, 3 for Cyclist, 4 for Van, and -1 for any other.
    """
    return _CLASS_IDS.get(cls_type, -1)


class Object3d:
    """One labelled object, in the rectified camera frame.

    Args:
        line: A line of a label file.

    Attributes:
        src: That line.
        cls_type: The class name.
        cls_id: Its number, from `cls_type_to_id`.
        truncation: The share of the object that is outside the image.
        occlusion: From 0, fully visible, to 3, unknown.
        alpha: The observation angle, in radians.
        box2d: `[4]` pixels: left, top, right, bottom.
        h: The height, in metres.
        w: The width.
        l: The length.
        loc: `[3]` metres: the centre of the bottom face.
        dis_to_cam: The distance of that from the camera.
        ry: The turn about the camera's y axis, in radians.
        score: The confidence, or -1 if the line has none.
        level: The difficulty, as `get_kitti_obj_level` returns it.
        level_str: Its name.

    Raises:
        DataError: If the line is malformed.
    """

    def __init__(self, line: str) -> None:
        parsed = parse_objects(split_rows(line, Path("a label line")))
        self.src = line
        self.cls_type = str(parsed.names[0])
        self.cls_id = cls_type_to_id(self.cls_type)
        self.truncation = float(parsed.truncated[0])
        self.occlusion = float(parsed.occluded[0])
        self.alpha = float(parsed.alpha[0])
        self.box2d = parsed.bbox[0].astype(np.float32)
        self.l, self.h, self.w = parsed.dimensions[0].tolist()
        self.loc = parsed.location[0].astype(np.float32)
        self.dis_to_cam = float(np.linalg.norm(self.loc))
        self.ry = float(parsed.rotation_y[0])
        self.score = float(parsed.score[0])
        self.level = int(difficulties(parsed)[0])
        self.level_str = _LEVEL_NAMES[self.level]

    def get_kitti_obj_level(self) -> int:
        """Give the benchmark's difficulty.

        Returns:
            0 for easy, 1 for moderate, 2 for hard, and -1 for an object that none of them counts.
        """
        return self.level

    def generate_corners3d(self) -> Array:
        """Find the box's corners.

        Returns:
            `[8, 3]` in the rectified camera frame: the bottom face, and then the top.
        """
        box = [*self.loc, self.l, self.h, self.w, self.ry]
        return boxes3d_to_corners3d_kitti_camera(np.array([box]))[0]

    def to_kitti_format(self) -> str:
        """Write the object as its attributes are now.

        Returns:
            A line of a label file, without a score or a line end.
        """
        in_image = [self.truncation, self.occlusion, self.alpha, *self.box2d]
        in_space = [self.h, self.w, self.l, *self.loc, self.ry]
        objects = KittiObjects(np.array([self.cls_type]), np.array([[*in_image, *in_space, -1]]))
        return format_objects(objects).rstrip()


def get_objects_from_label(label_file: str | Path) -> list[Object3d]:
    """Read a label file.

    Args:
        label_file: The file.

    Returns:
        An object for each line, `DontCare` regions included.

    Raises:
        DataError: If the file is missing, or a line is malformed.
    """
    return [Object3d(" ".join(row.fields)) for row in read_rows(Path(label_file))]
