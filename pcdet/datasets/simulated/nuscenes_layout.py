"""Writes simulated drives as nuScenes' scans and tables.

nuScenes calls a drive a scene, a labelled scan a sample or key frame, and a scan between those a sweep. Its tables are
JSON lists whose rows refer to each other by token.
"""

import hashlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.console import log, track
from pcdet.datasets.nuscenes.splits import official_scenes
from pcdet.datasets.simulated.drive import EGO_FROM_SENSOR, SENSOR_HEIGHT, Moment, drive
from pcdet.datasets.simulated.files import claim_folder, write_file
from pcdet.errors import DataError
from pcdet.structures.geometry import Array, quaternions, turns_about_z

VERSION = "v1.0-trainval"
SAMPLES_PER_SCENE = 4
_SCANS_PER_SAMPLE = 3
_START = 1_500_000_000_000_000  # microseconds
_BETWEEN_SCENES = 10**8  # microseconds

Row = dict[str, Any]
Tables = dict[str, list[Row]]


def write_dataset(root: Path, train: int, val: int, seed: int = 0) -> None:
    """Write `train` and `val` samples. The scenes take official names, so that the official splits apply."""
    claim_folder(root)
    scenes = _plan_scenes("train", train) + _plan_scenes("val", val)
    tables: Tables = defaultdict(list, _fixed_tables())
    for scene, sample_count in track(scenes, "Simulating", len(scenes)):
        rng = np.random.default_rng([seed, _scene_number(scene)])
        scan_count = (sample_count - 1) * _SCANS_PER_SAMPLE + 1  # it starts and ends with a key frame
        moments = list(drive(rng, scan_count))
        for position, moment in enumerate(moments):
            write_file(root / VERSION / _scan_path(scene, position, moment), _scan_file(moment.scan.points))
        _add_scans(tables, scene, moments)
        _add_samples(tables, scene, moments[::_SCANS_PER_SAMPLE])
        _add_annotations(tables, scene, moments[::_SCANS_PER_SAMPLE])
    for table, rows in tables.items():
        write_file(root / VERSION / VERSION / f"{table}.json", json.dumps(rows, indent=0).encode())
    log.info(f"{train} training and {val} validation samples are in {root}. They are simulated, not real data.")


def _plan_scenes(split: str, sample_count: int) -> list[tuple[str, int]]:
    """The name of each scene, and its number of samples."""
    names = official_scenes(split)
    room = SAMPLES_PER_SCENE * len(names)
    if sample_count > room:
        raise DataError(f"the split {split} has room for {room} samples", fix=f"give a smaller --{split}")
    starts = range(0, sample_count, SAMPLES_PER_SCENE)
    return [(name, min(SAMPLES_PER_SCENE, sample_count - start)) for name, start in zip(names, starts, strict=False)]


def _fixed_tables() -> Tables:
    """The tables that are the same for all scenes."""
    x, y, heading = EGO_FROM_SENSOR
    mount = _pose(x, y, SENSOR_HEIGHT, heading)
    return {
        "sensor": [{"token": _token("sensor"), "channel": "LIDAR_TOP", "modality": "lidar"}],
        "calibrated_sensor": [
            {"token": _token("mount"), "sensor_token": _token("sensor"), "camera_intrinsic": [], **mount}
        ],
        "category": [{"token": _token("car"), "name": "vehicle.car", "description": "simulated"}],
        "attribute": [
            {"token": _token("moving"), "name": "vehicle.moving", "description": ""},
            {"token": _token("parked"), "name": "vehicle.parked", "description": ""},
        ],
        "log": [{"token": _token("log"), "logfile": "", "vehicle": "", "date_captured": "", "location": "simulated"}],
        "map": [{"token": _token("map"), "log_tokens": [_token("log")], "category": "", "filename": ""}],
        "visibility": [],
    }


def _add_scans(tables: Tables, scene: str, moments: list[Moment]) -> None:
    """Add every scan, with the ego vehicle's pose."""
    scans = []
    for position, moment in enumerate(moments):
        token = _token(scene, position)
        timestamp = _timestamp(scene, moment)
        x, y, heading = moment.world_from_ego.tolist()
        tables["ego_pose"].append({"token": token, "timestamp": timestamp, **_pose(x, y, 0, heading)})
        next_sample = (position + _SCANS_PER_SAMPLE - 1) // _SCANS_PER_SAMPLE  # which a sweep belongs to
        scans.append(
            {
                "token": token,
                "timestamp": timestamp,
                "is_key_frame": _is_key_frame(position),
                "filename": _scan_path(scene, position, moment),
                "sample_token": _sample_token(scene, next_sample),
                "ego_pose_token": token,
                "calibrated_sensor_token": _token("mount"),
                "fileformat": "pcd",
                "width": 0,
                "height": 0,
            }
        )
    tables["sample_data"] += _linked(scans)


def _add_samples(tables: Tables, scene: str, key_frames: list[Moment]) -> None:
    """Add the scene, and a sample for each key frame."""
    samples = [
        {"token": _sample_token(scene, sample), "timestamp": _timestamp(scene, moment), "scene_token": _token(scene)}
        for sample, moment in enumerate(key_frames)
    ]
    tables["sample"] += _linked(samples)
    tables["scene"].append(
        {
            "token": _token(scene),
            "name": scene,
            "log_token": _token("log"),
            "description": "",
            "first_sample_token": samples[0]["token"],
            "last_sample_token": samples[-1]["token"],
            "nbr_samples": len(samples),
        }
    )


def _add_annotations(tables: Tables, scene: str, key_frames: list[Moment]) -> None:
    """Add an instance for each car, with its box in every key frame."""
    for car in range(len(key_frames[0].cars)):
        annotations = [_annotation(scene, sample, moment, car) for sample, moment in enumerate(key_frames)]
        tables["sample_annotation"] += _linked(annotations)
        tables["instance"].append(
            {
                "token": annotations[0]["instance_token"],
                "category_token": _token("car"),
                "first_annotation_token": annotations[0]["token"],
                "last_annotation_token": annotations[-1]["token"],
            }
        )


def _annotation(scene: str, sample: int, moment: Moment, car: int) -> Row:
    x, y, z, length, width, height, heading = moment.cars[car].tolist()
    attribute = "parked"
    if moment.is_moving[car]:
        attribute = "moving"
    return {
        "token": _token(scene, sample * _SCANS_PER_SAMPLE, car),
        "sample_token": _sample_token(scene, sample),
        "instance_token": _token(scene, "car", car),
        "size": [width, length, height],
        **_pose(x, y, z, heading),
        "attribute_tokens": [_token(attribute)],
        "visibility_token": "",
        "num_lidar_pts": int(moment.scan.hits[car]),
        "num_radar_pts": 0,
    }


def _scan_path(scene: str, position: int, moment: Moment) -> str:
    folder = "sweeps"
    if _is_key_frame(position):
        folder = "samples"
    return f"{folder}/LIDAR_TOP/{scene}__LIDAR_TOP__{_timestamp(scene, moment)}.pcd.bin"


def _scan_file(points: Array) -> bytes:
    """Five columns: x, y, z, an intensity from 0 to 255, and a ring index, which is left at 0."""
    intensities = (points[:, 3] * 255).round()
    return np.column_stack([points[:, :3], intensities, np.zeros(len(points))]).astype("<f4").tobytes()


def _is_key_frame(position: int) -> bool:
    return position % _SCANS_PER_SAMPLE == 0


def _scene_number(scene: str) -> int:
    """61 for `scene-0061`."""
    return int(scene[-4:])


def _timestamp(scene: str, moment: Moment) -> int:
    return _START + _scene_number(scene) * _BETWEEN_SCENES + round(moment.seconds * 1e6)


def _token(*parts: str | int) -> str:
    """32 hexadecimal digits, the same for the same parts."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _sample_token(scene: str, sample: int) -> str:
    return _token(scene, "sample", sample)


def _pose(x: float, y: float, z: float, heading: float) -> dict[str, list[float]]:
    [rotation] = quaternions(turns_about_z(np.array([heading])))
    return {"translation": [x, y, z], "rotation": rotation.tolist()}


def _linked(rows: list[Row]) -> list[Row]:
    """The rows, each with the tokens of the one before and the one after it."""
    tokens = ["", *(row["token"] for row in rows), ""]
    return [row | {"prev": tokens[position], "next": tokens[position + 2]} for position, row in enumerate(rows)]
