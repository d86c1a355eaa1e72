"""Reads the raw JSON tables. A link to a row that is absent, as in a cut-down copy, ends its chain."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.console import log
from pcdet.datasets.nuscenes.infos import Infos
from pcdet.errors import DataError
from pcdet.io.documents import expecting, read_json
from pcdet.io.nuscenes_boxes import BICYCLE_RACK, MAX_BYTES, GlobalBoxes
from pcdet.structures.geometry import Array, headings, rotation_matrices

NAMES = (
    *("scene", "sample", "sensor", "calibrated_sensor", "sample_data", "ego_pose"),
    *("category", "instance", "attribute", "sample_annotation"),
)
IGNORED = "ignore"
_CLASS_OF = {
    **{
        f"human.pedestrian.{kind}": "pedestrian" for kind in ("adult", "child", "construction_worker", "police_officer")
    },
    **{f"vehicle.{name}": name for name in ("car", "truck", "trailer", "motorcycle", "bicycle")},
    "vehicle.bus.bendy": "bus",
    "vehicle.bus.rigid": "bus",
    "vehicle.construction": "construction_vehicle",
    "movable_object.barrier": "barrier",
    "movable_object.trafficcone": "traffic_cone",
    "static_object.bicycle_rack": BICYCLE_RACK,
}
_LONGEST_GAP = 1.5  # seconds to a neighbouring annotation that still gives a velocity
Row = dict[str, Any]


class Tables:
    """All samples, in the order of their table. Only the top LiDAR's rows are kept in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        log.info(f"Reading the tables in {folder}")
        top = self._read("sensor", lambda row: row["channel"] == "LIDAR_TOP")
        self._mounts = self._read("calibrated_sensor", lambda row: row["sensor_token"] in top)
        self._scans = self._read("sample_data", lambda row: row["calibrated_sensor_token"] in self._mounts)
        with self._expecting():
            needed = {scan["ego_pose_token"] for scan in self._scans.values()}
            self._poses, scenes = self._read("ego_pose", lambda row: row["token"] in needed), self._read("scene")
            key_scans = {scan["sample_token"]: scan for scan in self._scans.values() if scan["is_key_frame"]}
            self._samples = self._read("sample", lambda row: row["token"] in key_scans)
            self._key_scans = [key_scans[token] for token in self._samples]
            self.scenes = np.array([scenes[row["scene_token"]]["name"] for row in self._samples.values()], str)
            self.ego_positions = _motions([self._poses[scan["ego_pose_token"]] for scan in self._key_scans])[:, :3, 3]
            self.labels, self._velocities, self._lidar_points = self._annotations()
        if not self._samples:
            raise DataError("no sample has a LIDAR_TOP scan", path=folder, fix="unpack the whole of the metadata there")

    def infos(self, sweeps: int) -> Infos:
        """With `sweeps` scans for each sample. Boxes with no LiDAR and no radar point are left out."""
        with self._expecting():
            chains = [self._chain(scan, sweeps) for scan in self._key_scans]
            scans = [scan for chain in chains for scan in chain]
            global_from_ego = _motions([self._poses[scan["ego_pose_token"]] for scan in scans])
            ego_from_scan = _motions([self._mounts[scan["calibrated_sensor_token"]] for scan in scans])
            times = 1e-6 * np.array([[scan["timestamp"] for scan in chain] for chain in chains], float)
            files = np.array([[scan["filename"].encode() for scan in chain] for chain in chains])
        global_from_scan = (global_from_ego @ ego_from_scan).reshape(-1, sweeps, 4, 4)
        lidar_from_global, seen = np.linalg.inv(global_from_scan[:, 0]), self.labels.scores != 0
        labels = self.labels[seen]
        return Infos(
            tokens=np.array(list(self._samples), str),
            scans=files,
            lidar_from_scan=(lidar_from_global[:, None] @ global_from_scan)[:, :, :3],
            lags=times[:, :1] - times,
            global_from_lidar=global_from_scan[:, 0],
            labelled=np.full(len(chains), len(self.labels) > 0),
            box_starts=np.searchsorted(labels.samples, np.arange(len(chains) + 1)),
            boxes=_in_lidar_frame(labels, self._velocities[seen], lidar_from_global[labels.samples]),
            names=np.where(labels.names == BICYCLE_RACK, IGNORED, labels.names),
            lidar_points=self._lidar_points[seen],
        )

    def _chain(self, scan: Row, length: int) -> list[Row]:
        """Where a scene begins, its first scan repeats."""
        chain = [scan]
        while len(chain) < length:
            chain.append(self._scans.get(chain[-1]["prev"], chain[-1]))
        return chain

    def _annotations(self) -> tuple[GlobalBoxes, Array, Array]:
        """Sorted by sample; with their velocities `[N, 3]`, and their counts of LiDAR points."""
        categories, instances, attributes = map(self._read, ("category", "instance", "attribute"))
        table = self._read("sample_annotation", lambda row: row["sample_token"] in self._samples)
        position = {token: number for number, token in enumerate(self._samples)}
        rows = sorted(table.values(), key=lambda row: position[row["sample_token"]])
        kinds = [categories[instances[row["instance_token"]]["category_token"]]["name"] for row in rows]

        first, last = ([table.get(row[link], row) for row in rows] for link in ("prev", "next"))
        before, after = (
            1e-6 * np.array([self._samples[row["sample_token"]]["timestamp"] for row in end], float)
            for end in (first, last)
        )
        neighbours = np.array([(a is not row) + (b is not row) for a, row, b in zip(first, rows, last, strict=True)])
        seconds = np.where((after > before) & (after - before <= _LONGEST_GAP * neighbours), after - before, np.nan)
        velocities = (_vectors(last, "translation", 3) - _vectors(first, "translation", 3)) / seconds[:, None]

        lidar_points = np.array([row["num_lidar_pts"] for row in rows], int)
        labels = GlobalBoxes(
            samples=np.array([position[row["sample_token"]] for row in rows], int),
            # A name without a dot is not from nuScenes' taxonomy, and stays as it is.
            names=np.array([_CLASS_OF.get(kind, IGNORED if "." in kind else kind) for kind in kinds], str),
            translation=_vectors(rows, "translation", 3),
            size=_vectors(rows, "size", 3),
            rotation=_vectors(rows, "rotation", 4),
            velocity=velocities[:, :2],
            attributes=np.array(
                [attributes[own[0]]["name"] if (own := r["attribute_tokens"]) else "" for r in rows], str
            ),
            scores=lidar_points + np.array([row["num_radar_pts"] for row in rows], int),
        )
        return labels, velocities, lidar_points

    def _read(self, name: str, wanted: Callable[[Row], bool] = bool) -> dict[str, Row]:
        path = self._folder / f"{name}.json"
        with expecting(f"a table of {name}", path, "unpack the metadata again"):
            rows = read_json(path, MAX_BYTES, lambda row: row if "token" not in row or wanted(row) else None)
            return {row["token"]: row for row in rows if row is not None}

    def _expecting(self) -> Any:
        return expecting("a whole set of tables", self._folder, "unpack the metadata again")


def _vectors(rows: Sequence[Row], key: str, size: int) -> Array:
    return np.array([row[key] for row in rows], float).reshape(len(rows), size)


def _motions(rows: Sequence[Row]) -> Array:
    """`[N, 4, 4]`."""
    matrices = np.tile(np.eye(4), (len(rows), 1, 1))
    matrices[:, :3, :3], matrices[:, :3, 3] = (
        rotation_matrices(_vectors(rows, "rotation", 4)),
        _vectors(rows, "translation", 3),
    )
    return matrices


def _in_lidar_frame(labels: GlobalBoxes, velocities: Array, lidar_from_global: Array) -> Array:
    turns = lidar_from_global[:, :3, :3]
    centres = np.einsum("nij,nj->ni", turns, labels.translation) + lidar_from_global[:, :3, 3]
    heading, velocity = headings(turns @ rotation_matrices(labels.rotation)), np.einsum("nij,nj->ni", turns, velocities)
    return np.column_stack([centres, labels.size[:, [1, 0, 2]], heading, velocity[:, :2]]).astype(np.float32)
