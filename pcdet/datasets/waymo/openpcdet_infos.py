"""Reads the infos that OpenPCDet prepared for one segment."""

from pathlib import Path
from typing import Any

import numpy as np

from pcdet.datasets.sequences.infos import RecordedFrame
from pcdet.datasets.waymo.frames import NANOSECONDS_PER_TICK, scan_name
from pcdet.io.documents import expecting
from pcdet.io.pickles import read_pickle
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array


def read_openpcdet_segment(path: Path) -> tuple[str, list[RecordedFrame]]:
    """Give the segment's context name, and its frames.

    Raises:
        DataError: If the file holds something else.
    """
    infos = read_pickle(path)
    with expecting("a segment's info file of OpenPCDet", path, fix="move it away, so that pcdet prepares its own"):
        return str(infos[0]["metadata"]["context_name"]), [_frame(info) for info in infos]


def _frame(info: dict[str, Any]) -> RecordedFrame:
    objects = None
    if "annos" in info:
        objects = _objects(info["annos"])
    return RecordedFrame(
        scan=scan_name(int(info["point_cloud"]["sample_idx"])),
        time=int(info["metadata"]["timestamp_micros"]) * NANOSECONDS_PER_TICK,
        pose=np.reshape(info["pose"], (4, 4)),
        objects=objects,
    )


def _objects(annos: dict[str, Array]) -> Boxes[Array]:
    """Files from before OpenPCDet 0.6 have boxes without velocities."""
    names = np.asarray(annos["name"], str)
    if len(names) == 0:
        return Boxes(np.zeros((0, 9)), names=names)
    objects = Boxes(
        np.asarray(annos["gt_boxes_lidar"], np.float32),
        names=names,
        num_points=np.asarray(annos["num_points_in_gt"], np.int32),
        difficulties=np.asarray(annos["difficulty"], np.int8),
        track_ids=np.asarray(annos["obj_ids"], str),
    )
    if objects.boxes.shape[1] not in (7, 9):
        raise ValueError("a box has neither 7 nor 9 values")
    if "unknown" in names:
        return objects[names != "unknown"]
    return objects
