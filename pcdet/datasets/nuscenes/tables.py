"""Reads nuScenes' raw JSON tables.

They form a relational database whose rows refer to each other by token. A `sample` is a labelled moment of a `scene`.
A `sample_data` row is one sensor's reading, with the sensor's mount (`calibrated_sensor`) and the car's `ego_pose`.
A `sample_annotation` is one box of an `instance`, which has a `category`. Readings and annotations are chained in
time by `prev` and `next`. A link to a row that is absent, as in a cut-down copy, ends its chain.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.console import log
from pcdet.datasets.nuscenes.infos import Infos
from pcdet.errors import DataError
from pcdet.io.documents import expecting, read_json
from pcdet.io.nuscenes_boxes import BICYCLE_RACK, MAX_BYTES, GlobalBoxes
from pcdet.structures.geometry import Array, headings, rotation_matrices

TABLE_NAMES = (
    "scene",
    "sample",
    "sensor",
    "calibrated_sensor",
    "sample_data",
    "ego_pose",
    "category",
    "instance",
    "attribute",
    "sample_annotation",
)
IGNORED = "ignore"  # the name of an object that is none of the benchmark's classes
_CLASS_OF_CATEGORY = {
    "human.pedestrian.adult": "pedestrian",
    "human.pedestrian.child": "pedestrian",
    "human.pedestrian.construction_worker": "pedestrian",
    "human.pedestrian.police_officer": "pedestrian",
    "vehicle.car": "car",
    "vehicle.truck": "truck",
    "vehicle.trailer": "trailer",
    "vehicle.motorcycle": "motorcycle",
    "vehicle.bicycle": "bicycle",
    "vehicle.bus.bendy": "bus",
    "vehicle.bus.rigid": "bus",
    "vehicle.construction": "construction_vehicle",
    "movable_object.barrier": "barrier",
    "movable_object.trafficcone": "traffic_cone",
    "static_object.bicycle_rack": BICYCLE_RACK,
}
_LONGEST_GAP = 1.5  # seconds to a neighbouring annotation that still gives a velocity
_SECONDS_PER_TICK = 1e-6  # timestamps are in microseconds
_FIX = "unpack the metadata again"

Row = dict[str, Any]
Table = dict[str, Row]  # by token


class TableReader:
    """Reads single tables of a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, name: str, wanted: Callable[[Row], bool] | None = None) -> Table:
        """The rows that are not `wanted` are dropped while parsing, so that a large table is never held whole."""

        def keep_if_wanted(row: Row) -> Row | None:
            if wanted is None or "token" not in row or wanted(row):
                return row
            return None

        path = self._folder / f"{name}.json"
        with expecting(f"a table of {name}", path, _FIX):
            rows = read_json(path, MAX_BYTES, keep_if_wanted)
            return {row["token"]: row for row in rows if row is not None}

    def expecting_whole_tables(self) -> AbstractContextManager[None]:
        """Turns a token that leads nowhere into an error about the folder."""
        return expecting("a whole set of tables", self._folder, _FIX)


class Tables(TableReader):
    """All F samples, in the order of their table. Of the sensors' rows, only the top LiDAR's are kept in memory.

    Args:
        folder: Holds the JSON files.

    Attributes:
        scenes: `[F]` the name of each sample's scene.
        ego_positions: `[F, 3]` the car's position in the global frame, in metres.
        labels: All annotations, sorted by sample. Their scores are their numbers of LiDAR and radar points.

    Raises:
        DataError: If a table is missing or malformed, or no sample has a scan.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        log.info(f"Reading the tables in {folder}")
        lidars = self.read("sensor", lambda row: row["channel"] == "LIDAR_TOP")
        self._mounts = self.read("calibrated_sensor", lambda row: row["sensor_token"] in lidars)
        self._scans = self.read("sample_data", lambda row: row["calibrated_sensor_token"] in self._mounts)
        with self.expecting_whole_tables():
            pose_tokens = {scan["ego_pose_token"] for scan in self._scans.values()}
            self._poses = self.read("ego_pose", lambda row: row["token"] in pose_tokens)
            scenes = self.read("scene")
            key_scans = {scan["sample_token"]: scan for scan in self._scans.values() if scan["is_key_frame"]}
            self._samples = self.read("sample", lambda row: row["token"] in key_scans)
            self._key_scans = [key_scans[token] for token in self._samples]
            self.scenes = np.array([scenes[row["scene_token"]]["name"] for row in self._samples.values()], str)
            self.ego_positions = self._global_from_ego(self._key_scans)[:, :3, 3]
            self.labels, self._velocities, self._lidar_points = self._read_annotations()
        if not self._samples:
            raise DataError("no sample has a LIDAR_TOP scan", path=folder, fix="unpack the whole of the metadata there")

    def infos(self, sweeps: int) -> Infos:
        """Make the infos, with `sweeps` scans for each sample. Boxes with no LiDAR and no radar point are left out."""
        with self.expecting_whole_tables():
            scans = []
            for key_scan in self._key_scans:
                scans += self._with_earlier_sweeps(key_scan, sweeps)
            global_from_ego = self._global_from_ego(scans)
            ego_from_scan = rigid_motions([self._mounts[scan["calibrated_sensor_token"]] for scan in scans])
            times = _seconds(scans).reshape(-1, sweeps)
            files = np.array([scan["filename"].encode() for scan in scans]).reshape(-1, sweeps)
        global_from_scan = (global_from_ego @ ego_from_scan).reshape(-1, sweeps, 4, 4)
        global_from_lidar = global_from_scan[:, 0]
        lidar_from_global = np.linalg.inv(global_from_lidar)

        has_points = self.labels.scores != 0
        labels = self.labels[has_points]
        sample_count = len(self._samples)
        return Infos(
            tokens=np.array(list(self._samples), str),
            scans=files,
            lidar_from_scan=(lidar_from_global[:, None] @ global_from_scan)[:, :, :3],
            lags=times[:, :1] - times,
            global_from_lidar=global_from_lidar,
            labelled=np.full(sample_count, len(self.labels) > 0),
            box_starts=np.searchsorted(labels.samples, np.arange(sample_count + 1)),
            boxes=_in_lidar_frame(labels, self._velocities[has_points], lidar_from_global[labels.samples]),
            names=np.where(labels.names == BICYCLE_RACK, IGNORED, labels.names),
            lidar_points=self._lidar_points[has_points],
        )

    def _global_from_ego(self, scans: Sequence[Row]) -> Array:
        """The car's poses `[N, 4, 4]` when these scans were taken."""
        return rigid_motions([self._poses[scan["ego_pose_token"]] for scan in scans])

    def _with_earlier_sweeps(self, key_scan: Row, length: int) -> list[Row]:
        """Newest first. Where a scene begins, its first scan repeats."""
        chain = [key_scan]
        while len(chain) < length:
            oldest = chain[-1]
            chain.append(self._scans.get(oldest["prev"], oldest))
        return chain

    def _read_annotations(self) -> tuple[GlobalBoxes, Array, Array]:
        """The annotations sorted by sample, their velocities `[N, 3]`, and their numbers of LiDAR points `[N]`."""
        categories = self.read("category")
        instances = self.read("instance")
        attributes = self.read("attribute")
        annotations = self.read("sample_annotation", lambda row: row["sample_token"] in self._samples)
        sample_number = {token: number for number, token in enumerate(self._samples)}
        rows = sorted(annotations.values(), key=lambda row: sample_number[row["sample_token"]])

        category_tokens = [instances[row["instance_token"]]["category_token"] for row in rows]
        names = [_class_name(categories[token]["name"]) for token in category_tokens]
        velocities = self._estimate_velocities(rows, annotations)
        lidar_points = np.array([row["num_lidar_pts"] for row in rows], int)
        radar_points = np.array([row["num_radar_pts"] for row in rows], int)
        labels = GlobalBoxes(
            samples=np.array([sample_number[row["sample_token"]] for row in rows], int),
            names=np.array(names, str),
            translation=_vectors(rows, "translation", 3),
            size=_vectors(rows, "size", 3),
            rotation=_vectors(rows, "rotation", 4),
            velocity=velocities[:, :2],
            attributes=np.array([_attribute_name(row, attributes) for row in rows], str),
            scores=lidar_points + radar_points,
        )
        return labels, velocities, lidar_points

    def _estimate_velocities(self, rows: Sequence[Row], annotations: Table) -> Array:
        """`[N, 3]` in metres per second, from each object's previous and next annotation.

        An annotation stands in for a neighbour that it lacks. With none, or too long a gap, the velocity is NaN.
        """
        earlier = [annotations.get(row["prev"], row) for row in rows]
        later = [annotations.get(row["next"], row) for row in rows]
        has_earlier = np.array([other is not row for other, row in zip(earlier, rows, strict=True)], int)
        has_later = np.array([other is not row for other, row in zip(later, rows, strict=True)], int)

        start = _seconds([self._samples[row["sample_token"]] for row in earlier])
        end = _seconds([self._samples[row["sample_token"]] for row in later])
        usable = (end > start) & (end - start <= _LONGEST_GAP * (has_earlier + has_later))
        duration = np.where(usable, end - start, np.nan)
        displacement = _vectors(later, "translation", 3) - _vectors(earlier, "translation", 3)
        return displacement / duration[:, None]


def _class_name(category: str) -> str:
    """A name without a dot is not from nuScenes' taxonomy, and stays as it is."""
    if "." not in category:
        return category
    return _CLASS_OF_CATEGORY.get(category, IGNORED)


def _attribute_name(annotation: Row, attributes: Table) -> str:
    tokens = annotation["attribute_tokens"]
    if not tokens:
        return ""
    return attributes[tokens[0]]["name"]


def _seconds(rows: Sequence[Row]) -> Array:
    return _SECONDS_PER_TICK * np.array([row["timestamp"] for row in rows], float)


def _vectors(rows: Sequence[Row], key: str, size: int) -> Array:
    return np.array([row[key] for row in rows], float).reshape(len(rows), size)


def rigid_motions(rows: Sequence[Row]) -> Array:
    """`[N, 4, 4]` from rows with a `rotation`, which is a quaternion, and a `translation`."""
    matrices = np.tile(np.eye(4), (len(rows), 1, 1))
    matrices[:, :3, :3] = rotation_matrices(_vectors(rows, "rotation", 4))
    matrices[:, :3, 3] = _vectors(rows, "translation", 3)
    return matrices


def _in_lidar_frame(labels: GlobalBoxes, velocities: Array, lidar_from_global: Array) -> Array:
    """float32 boxes `[N, 9]`, given the global velocities `[N, 3]` and a motion `[N, 4, 4]` for each."""
    rotations = lidar_from_global[:, :3, :3]
    centres = np.einsum("nij,nj->ni", rotations, labels.translation) + lidar_from_global[:, :3, 3]
    sizes = labels.size[:, [1, 0, 2]]  # nuScenes gives the width first
    heading = headings(rotations @ rotation_matrices(labels.rotation))
    velocity = np.einsum("nij,nj->ni", rotations, velocities)
    return np.column_stack([centres, sizes, heading, velocity[:, :2]]).astype(np.float32)
