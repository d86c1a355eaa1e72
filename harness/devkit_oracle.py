"""What nuscenes-devkit makes of some tables. It runs in an environment of its own, without pcdet.

Arguments: the root, the version, the file to write, and optionally a result file and its split.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from nuscenes import NuScenes
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.common.utils import quaternion_yaw
from nuscenes.eval.detection.evaluate import DetectionEval
from nuscenes.utils.geometry_utils import transform_matrix
from pyquaternion import Quaternion

root, version, output, *results = sys.argv[1:]
tables = NuScenes(version, root, verbose=False)


def global_from_scan(scan):
    car, mount = (tables.get(name, scan[f"{name}_token"]) for name in ("ego_pose", "calibrated_sensor"))
    return np.matmul(*(transform_matrix(own["translation"], Quaternion(own["rotation"])) for own in (car, mount)))


def describe(sample):
    scans, boxes = [tables.get("sample_data", sample["data"]["LIDAR_TOP"])], []
    while len(scans) < 4:
        scans.append(next((own for own in tables.sample_data if own["token"] == scans[-1]["prev"]), scans[-1]))
    lidar_from_global = np.linalg.inv(global_from_scan(scans[0]))
    for box in tables.get_sample_data(scans[0]["token"])[1]:
        row = tables.get("sample_annotation", box.token)
        try:
            velocity = lidar_from_global[:3, :3] @ tables.box_velocity(box.token)
        except KeyError:  # a cut-down copy lacks the neighbours
            velocity = [np.nan] * 3
        if row["num_lidar_pts"] + row["num_radar_pts"]:
            boxes.append([*box.center, *box.wlh[[1, 0, 2]], quaternion_yaw(box.orientation), *velocity[:2]])
    return {
        "boxes": boxes,
        "global_from_lidar": global_from_scan(scans[0]).tolist(),
        "lidar_from_scan": [(lidar_from_global @ global_from_scan(scan))[:3].tolist() for scan in scans],
        "lags": [(scans[0]["timestamp"] - scan["timestamp"]) / 1e6 for scan in scans],
    }


for scan in tables.calibrated_sensor:
    scan.setdefault("camera_intrinsic", [])
answer = {"samples": {sample["token"]: describe(sample) for sample in tables.sample}}
if results:
    with tempfile.TemporaryDirectory() as folder:
        judge = DetectionEval(tables, config_factory("detection_cvpr_2019"), *results, folder, verbose=False)
        answer["metrics"] = judge.evaluate()[0].serialize()
Path(output).write_text(json.dumps(answer))
