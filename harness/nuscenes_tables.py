"""Random tables with every class and awkward case, and noisy results for them. There are no scans."""

import json

import numpy as np
from scipy.spatial.transform import Rotation

VERSION = "v1.0-mini"
KINDS = {
    "vehicle.car": "car", "vehicle.truck": "truck", "vehicle.bus.bendy": "bus", "vehicle.trailer": "trailer",
    "vehicle.construction": "construction_vehicle", "human.pedestrian.child": "pedestrian",
    "vehicle.motorcycle": "motorcycle", "vehicle.bicycle": "bicycle", "movable_object.trafficcone": "traffic_cone",
    "movable_object.barrier": "barrier", "static_object.bicycle_rack": "bicycle", "animal": "pedestrian",
}  # fmt: skip
ATTRIBUTES = ["vehicle.moving", "vehicle.parked", "cycle.with_rider"]


def _turn(rng, tilt=0.03):
    return Rotation.from_euler("zyx", [rng.uniform(-4, 4), *rng.normal(0, tilt, 2)]).as_quat()[[3, 0, 1, 2]].tolist()


def _linked(rows):
    tokens = ["", *(row["token"] for row in rows), ""]
    return [row | {"prev": tokens[i], "next": tokens[i + 2]} for i, row in enumerate(rows)]


def write_tables(root, seed):
    """The two scenes of mini_val, in `root/VERSION`. Returns the path of the result file."""
    rng, results = np.random.default_rng(seed), {}
    tables = {name: [] for name in ("scene", "sample", "sample_data", "ego_pose", "instance", "sample_annotation")}
    tables |= {
        "sensor": [{"token": own, "channel": own, "modality": "lidar"} for own in ("LIDAR_TOP", "LIDAR_LEFT")],
        "category": [{"token": kind, "name": kind} for kind in KINDS],
        "attribute": [{"token": name, "name": name} for name in ATTRIBUTES],
        "log": [{"token": "log"}],
        "map": [{"token": "map", "log_tokens": ["log"], "filename": ""}],
        "visibility": [],
    }
    tables["calibrated_sensor"] = [
        {"token": own, "sensor_token": own, "translation": rng.normal(size=3).tolist(), "rotation": _turn(rng)}
        for own in ("LIDAR_TOP", "LIDAR_LEFT")
    ]
    for scene in ("scene-0103", "scene-0916"):
        start, times = rng.uniform(300, 900, 3) * [1, 1, 0], 10**15 + np.cumsum(rng.choice([5, 5, 18], 6)) * 10**5
        samples = [{"token": f"{scene}/{i}", "timestamp": int(t), "scene_token": scene} for i, t in enumerate(times)]
        tables["scene"].append({"token": scene, "name": scene, "log_token": "log"})
        tables["sample"] += _linked(samples)
        results |= {sample["token"]: [] for sample in samples}
        for channel in ("LIDAR_LEFT", "LIDAR_TOP"):
            scans = []
            for step in range(1, 12):
                token, sample = f"{scene}/{channel}/{step}", samples[step // 2]
                position = (start + rng.normal(size=3)).tolist()
                tables["ego_pose"].append({"token": token, "translation": position, "rotation": _turn(rng)})
                scans.append({
                    "token": token, "sample_token": sample["token"], "ego_pose_token": token, "filename": token,
                    "calibrated_sensor_token": channel, "is_key_frame": step % 2 == 1,
                    "timestamp": sample["timestamp"] - 50_000 * (step % 2 == 0),
                })  # fmt: skip
            tables["sample_data"] += _linked(scans)
        for number in range(72):
            _add_object(tables, results, rng, f"{scene}/object {number}", list(KINDS)[number % 12], samples, start)
    (root / VERSION).mkdir(parents=True)
    for name, rows in tables.items():
        (root / VERSION / f"{name}.json").write_text(json.dumps(rows))
    (root / "results.json").write_text(json.dumps({"meta": {}, "results": results}))
    return root / "results.json"


def _add_object(tables, results, rng, token, kind, samples, start):
    size = rng.uniform(0.5, 4, 3) * (12 if "rack" in kind else 1)
    place, velocity, rows = start + rng.normal(0, [20, 20, 1]), rng.normal(0, [1, 1, 0.1]), []
    for sample in samples[rng.integers(3) :][: rng.integers(1, 7)]:
        centre = place + velocity * (sample["timestamp"] - samples[0]["timestamp"]) / 1e6
        row = {
            "translation": centre.tolist(),
            "size": size.tolist(),
            "rotation": _turn(rng),
            "sample_token": sample["token"],
        }
        rows.append(row | {
            "token": f"{token}/{len(rows)}", "instance_token": token,
            "attribute_tokens": rng.choice(ATTRIBUTES, rng.integers(2)).tolist(),
            "num_lidar_pts": int(rng.integers(4)), "num_radar_pts": int(rng.integers(2)),
        })  # fmt: skip
        for _ in range(rng.integers(3)):
            results[sample["token"]].append(row | {
                "translation": (centre + rng.normal(0, rng.choice([0.2, 1.5]), 3)).tolist(),
                "size": (size * rng.uniform(0.7, 1.3, 3)).tolist(), "rotation": _turn(rng),
                "velocity": (velocity[:2] + rng.normal(0, 0.4, 2)).tolist(), "detection_name": KINDS[kind],
                "detection_score": int(rng.integers(30)) / 29, "attribute_name": str(rng.choice(ATTRIBUTES)),
            })  # fmt: skip
    tables["instance"].append({"token": token, "category_token": kind})
    tables["sample_annotation"] += _linked(rows)
