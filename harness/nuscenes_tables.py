"""Random tables with every class and awkward case, and noisy results for them. There are no scans."""

import json

import numpy as np
from scipy.spatial.transform import Rotation

VERSION = "v1.0-mini"
CHANNELS = ("LIDAR_TOP", "LIDAR_LEFT")
# Each category, and the class that its detections are given.
CATEGORIES = {
    "vehicle.car": "car",
    "vehicle.truck": "truck",
    "vehicle.bus.bendy": "bus",
    "vehicle.trailer": "trailer",
    "vehicle.construction": "construction_vehicle",
    "human.pedestrian.child": "pedestrian",
    "vehicle.motorcycle": "motorcycle",
    "vehicle.bicycle": "bicycle",
    "movable_object.trafficcone": "traffic_cone",
    "movable_object.barrier": "barrier",
    "static_object.bicycle_rack": "bicycle",
    "animal": "pedestrian",
}
ATTRIBUTES = ["vehicle.moving", "vehicle.parked", "cycle.with_rider"]


def write_tables(root, seed):
    """Write the two scenes of mini_val to `root/VERSION`, and return the path of the result file."""
    rng = np.random.default_rng(seed)
    tables = {
        "scene": [],
        "sample": [],
        "sample_data": [],
        "ego_pose": [],
        "instance": [],
        "sample_annotation": [],
        "sensor": [{"token": channel, "channel": channel, "modality": "lidar"} for channel in CHANNELS],
        "calibrated_sensor": [_mount(rng, channel) for channel in CHANNELS],
        "category": [{"token": category, "name": category} for category in CATEGORIES],
        "attribute": [{"token": name, "name": name} for name in ATTRIBUTES],
        "log": [{"token": "log"}],
        "map": [{"token": "map", "log_tokens": ["log"], "filename": ""}],
        "visibility": [],
    }
    results = {}
    for scene in ("scene-0103", "scene-0916"):
        _add_scene(tables, results, rng, scene)
    (root / VERSION).mkdir(parents=True)
    for name, rows in tables.items():
        (root / VERSION / f"{name}.json").write_text(json.dumps(rows))
    (root / "results.json").write_text(json.dumps({"meta": {}, "results": results}))
    return root / "results.json"


def _rotation(rng, tilt=0.03):
    """A quaternion, with w first, of any heading and a slight tilt."""
    angles = [rng.uniform(-4, 4), *rng.normal(0, tilt, 2)]
    return Rotation.from_euler("zyx", angles).as_quat()[[3, 0, 1, 2]].tolist()


def _linked(rows):
    tokens = ["", *(row["token"] for row in rows), ""]
    return [row | {"prev": tokens[i], "next": tokens[i + 2]} for i, row in enumerate(rows)]


def _mount(rng, channel):
    translation = rng.normal(size=3).tolist()
    return {"token": channel, "sensor_token": channel, "translation": translation, "rotation": _rotation(rng)}


def _add_scene(tables, results, rng, scene):
    """Six samples. Some gaps between them are too long to give a velocity."""
    start = rng.uniform(300, 900, 3) * [1, 1, 0]
    times = 10**15 + np.cumsum(rng.choice([5, 5, 18], 6)) * 10**5
    samples = [{"token": f"{scene}/{i}", "timestamp": int(time), "scene_token": scene} for i, time in enumerate(times)]
    tables["scene"].append({"token": scene, "name": scene, "log_token": "log"})
    tables["sample"] += _linked(samples)
    for sample in samples:
        results[sample["token"]] = []
    for channel in reversed(CHANNELS):
        _add_scans(tables, rng, scene, channel, samples, start)
    for number in range(72):
        category = list(CATEGORIES)[number % len(CATEGORIES)]
        _add_object(tables, results, rng, f"{scene}/object {number}", category, samples, start)


def _add_scans(tables, rng, scene, channel, samples, start):
    """A key scan for each sample, and a sweep before each but the first."""
    scans = []
    for step in range(1, 12):
        token = f"{scene}/{channel}/{step}"
        sample = samples[step // 2]
        is_key_frame = step % 2 == 1
        timestamp = sample["timestamp"]
        if not is_key_frame:
            timestamp -= 50_000
        position = (start + rng.normal(size=3)).tolist()
        tables["ego_pose"].append({"token": token, "translation": position, "rotation": _rotation(rng)})
        scan = {
            "token": token,
            "sample_token": sample["token"],
            "ego_pose_token": token,
            "filename": token,
            "calibrated_sensor_token": channel,
            "is_key_frame": is_key_frame,
            "timestamp": timestamp,
        }
        scans.append(scan)
    tables["sample_data"] += _linked(scans)


def _add_object(tables, results, rng, token, category, samples, start):
    """An object that moves evenly through some of the samples, with up to two detections in each."""
    size = rng.uniform(0.5, 4, 3)
    if "rack" in category:
        size *= 12  # so that some bicycles stand in one
    first_position = start + rng.normal(0, [20, 20, 1])
    velocity = rng.normal(0, [1, 1, 0.1])
    annotations = []
    for sample in samples[rng.integers(3) :][: rng.integers(1, 7)]:
        centre = first_position + velocity * (sample["timestamp"] - samples[0]["timestamp"]) / 1e6
        annotation = {
            "translation": centre.tolist(),
            "size": size.tolist(),
            "rotation": _rotation(rng),
            "sample_token": sample["token"],
            "token": f"{token}/{len(annotations)}",
            "instance_token": token,
            "attribute_tokens": rng.choice(ATTRIBUTES, rng.integers(2)).tolist(),
            "num_lidar_pts": int(rng.integers(4)),
            "num_radar_pts": int(rng.integers(2)),
        }
        annotations.append(annotation)
        for _ in range(rng.integers(3)):
            detection = {
                "translation": (centre + rng.normal(0, rng.choice([0.2, 1.5]), 3)).tolist(),
                "size": (size * rng.uniform(0.7, 1.3, 3)).tolist(),
                "rotation": _rotation(rng),
                "sample_token": sample["token"],
                "velocity": (velocity[:2] + rng.normal(0, 0.4, 2)).tolist(),
                "detection_name": CATEGORIES[category],
                "detection_score": int(rng.integers(30)) / 29,
                "attribute_name": str(rng.choice(ATTRIBUTES)),
            }
            results[sample["token"]].append(detection)
    tables["instance"].append({"token": token, "category_token": category})
    tables["sample_annotation"] += _linked(annotations)
