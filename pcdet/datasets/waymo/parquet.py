"""Converts a segment of Waymo's second release, which has a Parquet table for each of its components.

The rows may come in any order, and the table of range images decodes to gigabytes. So each image is converted on its
own, and waits on the disk until its frame is put together.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.datasets.sequences.infos import RecordedFrame
from pcdet.datasets.waymo.frames import StoredLabel, recorded_frame, save_points
from pcdet.datasets.waymo.range_images import LaserCalibration, range_image_points
from pcdet.io.arrow import parquet_batches, parquet_rows
from pcdet.io.documents import expecting
from pcdet.structures.geometry import Array

COMPONENTS = ("lidar", "lidar_pose", "lidar_calibration", "vehicle_pose", "lidar_box")

_TIME = "key.frame_timestamp_micros"
_LASER = "key.laser_name"
_TOP_LASER = 1


def component_file(lidar_file: Path, component: str) -> Path:
    """Find one of a segment's tables, from that of its range images."""
    return lidar_file.parent.with_name(component) / lidar_file.name


def convert_parquet(lidar_file: Path, folder: Path) -> tuple[str, list[RecordedFrame]]:
    """Write each frame's points into a folder.

    Returns:
        The segment's context name, and its frames.

    Raises:
        DataError: If a table is missing or damaged.
    """
    with expecting("a segment of Waymo", lidar_file, fix="download its tables again"), np.errstate(all="ignore"):
        pose_columns = [_TIME, "[VehiclePoseComponent].world_from_vehicle.transform"]
        pose_rows = sorted(parquet_rows(component_file(lidar_file, "vehicle_pose"), pose_columns))
        poses = {time: np.array(values, float).reshape(4, 4) for time, values in pose_rows}
        if not poses:
            raise ValueError("it has no frames")
        _write_points(lidar_file, poses, folder)
        labels = _labels(lidar_file)
        frames = [recorded_frame(number, time, poses[time], labels[time]) for number, time in enumerate(poses)]
    return lidar_file.stem, frames


def _write_points(lidar_file: Path, poses: dict[int, Array], folder: Path) -> None:
    calibrations = _calibrations(component_file(lidar_file, "lidar_calibration"))
    with tempfile.TemporaryDirectory(dir=folder) as name:
        waiting = Path(name)
        for time, _, _, pixel_poses in _images(component_file(lidar_file, "lidar_pose"), "LiDARPoseComponent", 1):
            np.save(waiting / f"poses_{time}.npy", pixel_poses)

        parts: dict[int, set[tuple[int, int]]] = defaultdict(set)
        for time, laser, number, image in _images(lidar_file, "LiDARComponent", 2):
            pixel_poses = None
            if laser == _TOP_LASER:
                pose_file = waiting / f"poses_{time}.npy"
                if not pose_file.is_file():
                    raise ValueError(f"the frame at {time} has no row in lidar_pose")
                pixel_poses = np.load(pose_file)
            points = range_image_points(image, calibrations[laser], pixel_poses, poses[time])
            np.save(waiting / f"{time}_{laser}_{number}.npy", points)
            parts[time].add((laser, number))

        for frame_number, time in enumerate(poses):
            files = [waiting / f"{time}_{laser}_{number}.npy" for laser, number in sorted(parts[time])]
            save_points(folder, frame_number, [np.load(file) for file in files])


def _images(path: Path, component: str, returns: int) -> Iterator[tuple[int, int, int, Any]]:
    """Yield the time, the LiDAR, the return's number and the image, for each image of a table."""
    prefixes = [f"[{component}].range_image_return{number + 1}" for number in range(returns)]
    columns = [f"{prefix}.{part}" for prefix in prefixes for part in ("values", "shape")]
    for row in parquet_batches(path, [_TIME, _LASER, *columns], rows=1):
        time = int(row[_TIME][0].as_py())
        laser = int(row[_LASER][0].as_py())
        for number, prefix in enumerate(prefixes):
            values = row[f"{prefix}.values"][0].values
            if values is not None and len(values):
                yield time, laser, number, np.asarray(values).reshape(row[f"{prefix}.shape"][0].as_py())


def _calibrations(path: Path) -> dict[int, LaserCalibration]:
    names = ("extrinsic.transform", "beam_inclination.values", "beam_inclination.min", "beam_inclination.max")
    rows = parquet_rows(path, [_LASER, *(f"[LiDARCalibrationComponent].{name}" for name in names)])
    return {
        laser: LaserCalibration(np.array(extrinsic, float).reshape(4, 4), np.array(beams or [], float), lowest, highest)
        for laser, extrinsic, beams, lowest, highest in rows
    }


def _labels(lidar_file: Path) -> dict[int, list[StoredLabel]]:
    """By the frames' times. The test split has none."""
    labels: dict[int, list[StoredLabel]] = defaultdict(list)
    path = component_file(lidar_file, "lidar_box")
    if not path.exists() and lidar_file.parent.parent.name.startswith("testing"):
        return labels
    box = [f"box.{part}.{axis}" for part in ("center", "size") for axis in "xyz"]
    names = ["type", "num_lidar_points_in_box", "difficulty_level.detection", "speed.x", "speed.y", *box, "box.heading"]
    columns = [_TIME, "key.laser_object_id", *(f"[LiDARBoxComponent].{name}" for name in names)]
    for time, track_id, kind, num_points, difficulty, speed_x, speed_y, *values in parquet_rows(path, columns):
        speed = (speed_x or 0, speed_y or 0)
        labels[time].append(StoredLabel(kind, values, speed, num_points or 0, difficulty or 0, track_id))
    return labels
