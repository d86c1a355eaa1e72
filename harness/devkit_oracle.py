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

SWEEPS = 4


def pose_matrix(row):
    return transform_matrix(row["translation"], Quaternion(row["rotation"]))


def global_from_scan(tables, scan):
    global_from_ego = pose_matrix(tables.get("ego_pose", scan["ego_pose_token"]))
    ego_from_scan = pose_matrix(tables.get("calibrated_sensor", scan["calibrated_sensor_token"]))
    return global_from_ego @ ego_from_scan


def previous_scan(tables, scan):
    """The scan itself where there is none before it."""
    for candidate in tables.sample_data:
        if candidate["token"] == scan["prev"]:
            return candidate
    return scan


def lidar_boxes(tables, scan, lidar_from_global):
    """The labels that hold a point, as rows of nine numbers in the scan's frame."""
    rows = []
    _, boxes, _ = tables.get_sample_data(scan["token"])
    for box in boxes:
        annotation = tables.get("sample_annotation", box.token)
        try:
            velocity = lidar_from_global[:3, :3] @ tables.box_velocity(box.token)
        except KeyError:  # a cut-down copy lacks the neighbours
            velocity = [np.nan] * 3
        if annotation["num_lidar_pts"] + annotation["num_radar_pts"]:
            rows.append([*box.center, *box.wlh[[1, 0, 2]], quaternion_yaw(box.orientation), *velocity[:2]])
    return rows


def describe(tables, sample):
    """A sample under the names of pcdet's infos."""
    key_scan = tables.get("sample_data", sample["data"]["LIDAR_TOP"])
    scans = [key_scan]
    while len(scans) < SWEEPS:
        scans.append(previous_scan(tables, scans[-1]))
    global_from_lidar = global_from_scan(tables, key_scan)
    lidar_from_global = np.linalg.inv(global_from_lidar)
    return {
        "boxes": lidar_boxes(tables, key_scan, lidar_from_global),
        "global_from_lidar": global_from_lidar.tolist(),
        "lidar_from_scan": [(lidar_from_global @ global_from_scan(tables, scan))[:3].tolist() for scan in scans],
        "lags": [(key_scan["timestamp"] - scan["timestamp"]) / 1e6 for scan in scans],
    }


def score(tables, result_file, split):
    settings = config_factory("detection_cvpr_2019")
    with tempfile.TemporaryDirectory() as folder:
        metrics, _ = DetectionEval(tables, settings, result_file, split, folder, verbose=False).evaluate()
    return metrics.serialize()


def main():
    root, version, output, *results = sys.argv[1:]
    tables = NuScenes(version, root, verbose=False)
    for sensor in tables.calibrated_sensor:
        sensor.setdefault("camera_intrinsic", [])
    answer = {"samples": {sample["token"]: describe(tables, sample) for sample in tables.sample}}
    if results:
        answer["metrics"] = score(tables, *results)
    Path(output).write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
