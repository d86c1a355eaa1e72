"""Writes simulated drives as nuScenes' scans and tables. The car with the sensor moves, and so do some others."""

import hashlib
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.console import log, track
from pcdet.datasets.nuscenes.splits import official_scenes
from pcdet.datasets.simulated.files import claim_folder, write_file
from pcdet.datasets.simulated.lidar import ALL_AROUND, scan
from pcdet.datasets.simulated.street import random_street
from pcdet.errors import DataError
from pcdet.structures.geometry import Array, quaternions, rotate_xy, turns_about_z

VERSION = "v1.0-trainval"
SAMPLES_PER_SCENE, _SCANS_PER_SAMPLE, _SECONDS_PER_SCAN = 4, 3, 0.1
_MOUNT = np.array([0.9, 0.0, -math.pi / 2])  # x, y and heading on the car; as in nuScenes, the sensor's x points right
_MOUNT_HEIGHT = 1.73
_START = 1_500_000_000_000_000  # microseconds
Tables = dict[str, list[dict[str, Any]]]


def write_dataset(root: Path, train: int, val: int, seed: int = 0) -> None:
    """`train` and `val` count samples. The scenes take official names, so that the official splits apply."""
    claim_folder(root)
    tables: Tables = defaultdict(list, _fixed_tables())
    scenes = []
    for split, count in {"train": train, "val": val}.items():
        if count > (most := SAMPLES_PER_SCENE * len(official_scenes(split))):
            raise DataError(f"the split {split} has room for {most} samples", fix=f"give a smaller --{split}")
        starts = range(0, count, SAMPLES_PER_SCENE)
        scenes += [
            (name, min(SAMPLES_PER_SCENE, count - s)) for name, s in zip(official_scenes(split), starts, strict=False)
        ]
    for name, samples in track(scenes, "Simulating", len(scenes)):
        _drive(root / VERSION, name, samples, np.random.default_rng([seed, int(name[-4:])]), tables)
    for name, rows in tables.items():
        write_file(root / VERSION / VERSION / f"{name}.json", json.dumps(rows, indent=0).encode())
    log.info(f"{train} training and {val} validation samples are in {root}. They are simulated, not real data.")


def _token(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _pose(x: float, y: float, z: float, heading: float) -> dict[str, list[float]]:
    return {"translation": [x, y, z], "rotation": quaternions(turns_about_z(np.array([heading])))[0].tolist()}


def _compose(outer: Array, inner: Array) -> Array:
    """Poses as x, y, heading."""
    return np.append(outer[:2] + rotate_xy(inner[:2], outer[2]), outer[2] + inner[2])


def _linked(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    tokens = ["", *(row["token"] for row in rows), ""]
    return [row | {"prev": tokens[i], "next": tokens[i + 2]} for i, row in enumerate(rows)]


def _fixed_tables() -> Tables:
    mount = _pose(_MOUNT[0], _MOUNT[1], _MOUNT_HEIGHT, _MOUNT[2])
    return {
        "sensor": [{"token": _token("sensor"), "channel": "LIDAR_TOP", "modality": "lidar"}],
        "calibrated_sensor": [
            {"token": _token("mount"), "sensor_token": _token("sensor"), "camera_intrinsic": [], **mount}
        ],
        "category": [{"token": _token("car"), "name": "vehicle.car", "description": "simulated"}],
        "attribute": [
            {"token": _token(own), "name": f"vehicle.{own}", "description": ""} for own in ("moving", "parked")
        ],
        "log": [{"token": _token("log"), "logfile": "", "vehicle": "", "date_captured": "", "location": "simulated"}],
        "map": [{"token": _token("map"), "log_tokens": [_token("log")], "category": "", "filename": ""}],
        "visibility": [],
    }


def _drive(folder: Path, name: str, samples: int, rng: np.random.Generator, tables: Tables) -> None:
    """The street's frame is the sensor's at the first scan."""
    street = random_street(rng, widest_bearing=math.pi, level=True)
    speeds = rng.uniform(1, 3, len(street.cars)) * (rng.random(len(street.cars)) < 0.5)
    car = np.array([*rng.uniform(300, 1500, 2), rng.uniform(-3, 3)])
    own_speed, own_turn = rng.uniform([1, -0.1], [3, 0.1])
    anchor, unmount = _compose(car, _MOUNT), np.append(rotate_xy(-_MOUNT[:2], -_MOUNT[2]), -_MOUNT[2])
    scans, keys, tracks = [], [], defaultdict(list)
    for step in range((samples - 1) * _SCANS_PER_SAMPLE + 1):
        seconds, is_key = step * _SECONDS_PER_SCAN, step % _SCANS_PER_SAMPLE == 0
        moved = _compose(_compose(unmount, np.array([own_speed * seconds, 0, own_turn * seconds])), _MOUNT)
        now = street.after(speeds * seconds)
        seen, time = scan(now.seen_from(moved), rng, ALL_AROUND), _START + int(name[-4:]) * 10**8 + round(seconds * 1e6)
        file = f"{'samples' if is_key else 'sweeps'}/LIDAR_TOP/{name}__LIDAR_TOP__{time}.pcd.bin"
        points = np.column_stack([seen.points[:, :3], (seen.points[:, 3] * 255).round(), np.zeros(len(seen.points))])
        write_file(folder / file, points.astype("<f4").tobytes())

        x, y, heading = _compose(_compose(anchor, moved), unmount).tolist()
        tables["ego_pose"].append({"token": _token(name, step), "timestamp": time, **_pose(x, y, 0, heading)})
        sample = _token(name, "sample", -(-step // _SCANS_PER_SAMPLE))
        links = {
            "sample_token": sample,
            "ego_pose_token": _token(name, step),
            "calibrated_sensor_token": _token("mount"),
        }
        scans.append(
            {"token": _token(name, step), "timestamp": time, "is_key_frame": is_key, "filename": file, **links}
        )
        if not is_key:
            continue
        keys.append({"token": sample, "timestamp": time, "scene_token": _token(name)})
        for number, (box, hits) in enumerate(zip(now.cars.tolist(), seen.hits.tolist(), strict=True)):
            x, y, heading = _compose(anchor, np.array([box[0], box[1], box[6]])).tolist()
            tracks[number].append({
                "token": _token(name, step, number), "sample_token": sample,
                "instance_token": _token(name, "car", number),
                "size": [box[4], box[3], box[5]], **_pose(x, y, box[2] + _MOUNT_HEIGHT, heading),
                "attribute_tokens": [_token("moving" if speeds[number] else "parked")], "visibility_token": "",
                "num_lidar_pts": hits, "num_radar_pts": 0,
            })  # fmt: skip
    ends = {"first_sample_token": keys[0]["token"], "last_sample_token": keys[-1]["token"], "nbr_samples": samples}
    tables["scene"].append({"token": _token(name), "name": name, "log_token": _token("log"), "description": "", **ends})
    tables["sample"] += _linked(keys)
    tables["sample_data"] += _linked([own | {"fileformat": "pcd", "width": 0, "height": 0} for own in scans])
    for rows in tracks.values():
        ends = {"first_annotation_token": rows[0]["token"], "last_annotation_token": rows[-1]["token"]}
        tables["instance"].append({"token": rows[0]["instance_token"], "category_token": _token("car"), **ends})
        tables["sample_annotation"] += _linked(rows)
