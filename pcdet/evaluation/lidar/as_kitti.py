"""The KITTI metric on data that has no camera, which is what OpenPCDet reports for custom data."""

from collections.abc import Mapping, Sequence

import numpy as np

from pcdet.datasets.kitti.camera import KittiCamera
from pcdet.evaluation.kitti.metric import check_classes, evaluate_kitti
from pcdet.evaluation.kitti.report import KittiReport
from pcdet.io.kitti_labels import KittiObjects
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

# A camera at the origin that only renames the axes: its x is the LiDAR's -y, its y is -z, and its z is x.
_CAMERA_FROM_LIDAR = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
_CAMERA = KittiCamera(_CAMERA_FROM_LIDAR, np.eye(3, 4), np.ones(2))
_EASY_RECTANGLE = [0, 0, 50, 50]  # pixels: high enough for an object to count as easy


class KittiStyleMetric:
    """Scores each class with the thresholds of a KITTI class, as if every object were easy.

    Args:
        kitti_names: The KITTI class of each class that is to be scored.

    Raises:
        ConfigError: If the KITTI metric has no such class.
    """

    def __init__(self, kitti_names: Mapping[str, str]) -> None:
        check_classes(list(kitti_names.values()), "or remove DATA_CONFIG.MAP_CLASS_TO_KITTI")
        self._kitti_names = kitti_names

    def evaluate(self, labels: Sequence[Boxes[Array]], detections: Sequence[Boxes[Array]]) -> KittiReport:
        """The 3D and bird's-eye rows of the KITTI report. Those of the image would mean nothing."""
        label_objects = [self._as_objects(frame) for frame in labels]
        detection_objects = [self._as_objects(frame) for frame in detections]
        class_names = list(dict.fromkeys(self._kitti_names.values()))
        report = evaluate_kitti(label_objects, detection_objects, class_names)
        rows = [row for row in report.rows if row.kind in ("3d", "bev")]
        return KittiReport(rows, report.label_counts)

    def _as_objects(self, frame: Boxes[Array]) -> KittiObjects:
        names = np.array([self._kitti_names.get(name, "") for name in frame.names], str)
        scores = frame.fields.get("scores", np.zeros(len(frame)))
        fields = _CAMERA.objects(frame.boxes, names, scores).fields()
        fields["bbox"] = np.tile(_EASY_RECTANGLE, (len(frame), 1))
        return KittiObjects.from_fields(**fields)
