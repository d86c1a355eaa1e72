"""Writes one simulated drive as a ROS 2 bag, without labels."""

import contextlib
import shutil
from pathlib import Path

import numpy as np

from pcdet.console import log, track
from pcdet.datasets.simulated.drive import drive
from pcdet.datasets.simulated.files import claim_folder
from pcdet.io.ros.bag_writer import BagWriter
from pcdet.io.ros.clouds import NANOSECONDS
from pcdet.io.ros.detections import header_fields

_TOPIC = "/points"
_FLOAT32 = 7  # a field's `datatype`
_FIELDS = [
    {"name": name, "offset": 4 * column, "datatype": _FLOAT32, "count": 1}
    for column, name in enumerate(("x", "y", "z", "intensity"))
]


def write_dataset(root: Path, train: int, val: int, seed: int = 0) -> None:
    """Write `train + val` clouds at 10 Hz into `root / "recording"`, with intensities up to 255."""
    claim_folder(root)
    folder = root / "recording"
    shutil.rmtree(folder, ignore_errors=True)  # that of an earlier call
    count = train + val
    with contextlib.closing(BagWriter(folder, {_TOPIC: "sensor_msgs/msg/PointCloud2"})) as bag:
        for moment in track(drive(np.random.default_rng(seed), count), "Simulating", count):
            points = moment.scan.points.astype("<f4")
            points[:, 3] = (255 * points[:, 3]).round()
            stamp = round((1 + moment.seconds) * NANOSECONDS)
            layout = {"height": 1, "width": len(points), "point_step": 4 * len(_FIELDS), "row_step": points.nbytes}
            content = {"fields": _FIELDS, "data": points.view(np.uint8).reshape(-1), "is_dense": True}
            bag.write(_TOPIC, {"header": header_fields("lidar", stamp), **layout, **content}, stamp)
    log.info(f"A drive of {count} clouds is in {folder}. It is simulated, not real data.")
