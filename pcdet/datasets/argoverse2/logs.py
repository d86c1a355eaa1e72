"""The files of one log. All geometry is in the vehicle's frame: x forward, y left, z up."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pcdet.datasets.sequences.infos import RecordedFrame, SequenceInfos
from pcdet.datasets.sequences.timeline import Timeline, pose_matrices
from pcdet.errors import DataError
from pcdet.io.arrow import read_feather
from pcdet.io.documents import expecting
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array, headings, rotation_matrices

ANNOTATIONS = "annotations.feather"
POSES = "city_SE3_egovehicle.feather"
SWEEPS = "sensors/lidar"

QUATERNION = ("qw", "qx", "qy", "qz")
CENTRE = ("tx_m", "ty_m", "tz_m")
SIZE = ("length_m", "width_m", "height_m")


def log_names(split_folder: Path) -> list[str]:
    """List the logs of a split, which may be missing."""
    return sorted(path.name for path in split_folder.glob("[!.]*") if path.is_dir())


def read_sweep(path: Path) -> Array:
    """Read float32 `[N, 4]`: x, y, z, and the intensity from 0 to 255."""
    columns = read_feather(path, ("x", "y", "z", "intensity"))
    with expecting("a sweep of Argoverse 2", path):
        return np.column_stack([values.astype(np.float32) for values in columns.values()])


def boxes_of(table: Mapping[str, Array]) -> Array:
    """Make float64 boxes `[N, 7]` from a table of annotations or detections."""
    rotations = rotation_matrices(_stacked(table, QUATERNION))
    return np.column_stack([_stacked(table, CENTRE), _stacked(table, SIZE), headings(rotations)])


def read_annotations(log: Path) -> Boxes[Array]:
    """Read all of a log's labels, with their `names` in upper case, `times`, `num_points` and `track_ids`."""
    others = ("timestamp_ns", "category", "num_interior_pts", "track_uuid")
    table = read_feather(log / ANNOTATIONS, (*CENTRE, *SIZE, *QUATERNION, *others))
    with expecting("a table of annotations", log / ANNOTATIONS):
        return Boxes(
            boxes_of(table),
            names=table["category"].astype(str),
            times=table["timestamp_ns"].astype(np.int64),
            num_points=table["num_interior_pts"].astype(np.int32),
            track_ids=table["track_uuid"].astype(str),
        )


def read_poses(log: Path, times: Array) -> Array:
    """Read the poses `[N, 4, 4]`, from the vehicle's frame to the city's, at some times `[N]` in nanoseconds.

    Raises:
        DataError: If the table has none at one of them.
    """
    table = read_feather(log / POSES, ("timestamp_ns", *QUATERNION, *CENTRE))
    row_at = {time: row for row, time in enumerate(table["timestamp_ns"].tolist())}
    missing = [time for time in times.tolist() if time not in row_at]
    if missing:
        fix = "check that timestamps were kept as integers, or download the log again"
        raise DataError(f"there is no pose at the time {missing[0]}", path=log / POSES, fix=fix)
    rows = [row_at[time] for time in times.tolist()]
    with expecting("a table of poses", log / POSES):
        return pose_matrices(_stacked(table, QUATERNION)[rows], _stacked(table, CENTRE)[rows])


def index_log(log: Path, labelled: bool) -> SequenceInfos:
    """Index a log's sweeps. Labels that have no point are left out.

    Raises:
        DataError: If it has no sweeps, or a table is missing or damaged.
    """
    times = sorted(int(path.stem) for path in (log / SWEEPS).glob("*.feather") if _is_time(path.stem))
    if not times:
        raise DataError("the log has no sweeps", path=log / SWEEPS, fix="download it again")
    poses = read_poses(log, np.array(times))
    labels = None
    if labelled:
        labels = _with_velocities(read_annotations(log), log)
        labels = labels.replace(names=np.char.capitalize(labels.names))[labels.num_points > 0]

    frames = []
    for time, pose in zip(times, poses, strict=True):
        objects = None if labels is None else labels[labels.times == time]
        frames.append(RecordedFrame(f"{time}.feather", time, pose, objects))
    return SequenceInfos.of_recording(log.name, frames)


def _is_time(stem: str) -> bool:
    return stem.isdecimal() and int(stem) < 1 << 63


def _with_velocities(labels: Boxes[Array], log: Path) -> Boxes[Array]:
    times, rows = np.unique(labels.times, return_inverse=True)
    timeline = Timeline(np.array([0, len(times)]), times, read_poses(log, times))
    velocities = timeline.velocities(rows, labels.track_ids, labels.boxes[:, :3])
    return labels.replace(boxes=np.column_stack([labels.boxes, velocities]))


def _stacked(table: Mapping[str, Array], names: tuple[str, ...]) -> Array:
    return np.column_stack([table[name].astype(float) for name in names])
