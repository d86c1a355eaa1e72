"""The commands on ROS recordings, and the example node."""

import json
import runpy
import sys
from unittest.mock import MagicMock

import numpy as np
import pypcd4
import pytest
import torch
from rosbags.highlevel import AnyReader
from scipy.spatial.transform import Rotation

from harness.bags import PERIOD, START, as_records, cloud_message, write_recording
from harness.runs import ROOT, TINY, pcdet, tiny_experiment
from pcdet.datasets.custom.project import read_project
from pcdet.inference import Predictor
from pcdet.io.ros.clouds import stamp_of


@pytest.fixture(scope="module")
def points(own_data):
    return np.load(own_data / "points" / "000001.npy").astype(np.float32)


def results_in(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.rglob("*.json"))]


def boxes_of(result):
    return np.array([entry["box"] for entry in result["objects"]])


def test_a_recording_is_predicted_tracked_and_shown_like_its_scans(checkpoint, predictor, points, tmp_path):
    bag = write_recording(tmp_path / "drive.bag", [points, points[:0], points])
    result = pcdet("predict", bag, "--ckpt", checkpoint, "--out", tmp_path / "found")
    assert result.status == 0, result.output
    found = results_in(tmp_path / "found")
    assert [(entry["frame_id"], entry["stamp_ns"]) for entry in found] == [
        ("lidar", START + n * PERIOD) for n in range(3)
    ]
    np.testing.assert_allclose(boxes_of(found[2]), predictor(points).boxes, atol=1e-4)
    assert found[1]["objects"] == []

    assert pcdet("track", tmp_path / "found", "--out", tmp_path / "later", "--score_threshold", 0).status == 0
    flags = "--ckpt", checkpoint, "--score_threshold", 0
    assert pcdet("predict", bag, *flags, "--track", "--out", tmp_path / "live").status == 0
    live = results_in(tmp_path / "live")
    assert live == results_in(tmp_path / "later")
    assert live[0]["objects"] == live[2]["objects"]
    assert [entry["track_id"] for entry in live[2]["objects"]] == list(range(1, len(found[0]["objects"]) + 1))

    assert pcdet("show", bag, *flags, "--frames", "000002", "--out", tmp_path / "shown").status == 0
    assert [path.name for path in (tmp_path / "shown").iterdir()] == ["000002.png"]


def test_each_recording_in_a_folder_gets_its_own_results(checkpoint, points, tmp_path):
    for name in ("a.bag", "b_mcap"):
        write_recording(tmp_path / name, [points[:9]])
    assert pcdet("predict", tmp_path, "--ckpt", checkpoint, "--out", tmp_path / "found").status == 0
    assert sorted(path.parent.name for path in tmp_path.glob("found/*/000000.json")) == ["a", "b_mcap"]


def test_an_upside_down_sensor_is_turned_by_tf_static(checkpoint, predictor, points, tmp_path):
    turn = Rotation.from_euler("xz", [180, 90], degrees=True)
    mounted = np.column_stack([turn.inv().apply(points[:, :3]).round(12), points[:, 3]])
    bag = write_recording(tmp_path / "drive", [mounted], links=[("base_link", "lidar", turn.as_quat())])
    command = "predict", bag, "--ckpt", checkpoint, "--out", tmp_path / "found"
    assert "add --mounting tf_static" in pcdet(*command).output  # the model was trained on the user's own sensor
    assert "turned back" in pcdet(*command, "--mounting", "tf_static").output
    boxes = boxes_of(results_in(tmp_path / "found")[0])
    np.testing.assert_allclose(turn.apply(boxes[:3, :3]), predictor(points).boxes[:3, :3], atol=1e-3)


def test_a_bag_of_detections_and_markers(checkpoint, predictor, points, tmp_path):
    command = ["predict", write_recording(tmp_path / "drive.bag", [points]), "--ckpt", checkpoint, "--track"]
    command += ["--format", "bag", "--score_threshold", 0, "--out", tmp_path / "found"]
    assert pcdet(*command).status == 0
    assert "folder of its own" in pcdet(*command).output
    with AnyReader([tmp_path / "found"]) as reader:
        found = {kind.topic: (time, reader.deserialize(data, kind.msgtype)) for kind, time, data in reader.messages()}

    recorded_at, array = found["/pcdet/detections"]
    assert (recorded_at, stamp_of(array), array.header.frame_id) == (START + 10**6, START, "lidar")
    clearing, *markers = found["/pcdet/markers"][1].markers
    assert clearing.action == clearing.DELETEALL
    assert [marker.type for marker in markers[:2]] == [clearing.CUBE, clearing.TEXT_VIEW_FACING]
    expected = predictor(points)
    for number, (detection, marker, box) in enumerate(zip(array.detections, markers[::2], expected.boxes, strict=True)):
        centre, size, turn = detection.bbox.center.position, detection.bbox.size, detection.bbox.center.orientation
        heading = Rotation.from_quat([turn.x, turn.y, turn.z, turn.w]).as_euler("xyz")[2]
        assert [centre.x, centre.y, centre.z, size.x, size.y, size.z, heading] == pytest.approx(box)
        assert (detection.id, detection.results[0].hypothesis.class_id) == (str(number + 1), "car")
        assert detection.results[0].hypothesis.score == expected.scores[number]
        assert (marker.pose, marker.scale) == (detection.bbox.center, size)


def test_extracted_scans_match_the_recordings_prelabels(checkpoint, points, tmp_path):
    bag = write_recording(tmp_path / "drive_mcap", [points[number:] for number in range(3)])
    project = tmp_path / "project"
    assert pcdet("extract", bag, "--every", 2, "--out", project).status == 0
    assert np.array_equal(pypcd4.PointCloud.from_path(project / "lidar/000002.pcd").numpy(), points[2:])
    assert "choose another --out" in pcdet("extract", bag, "--out", project).output

    flags = "--format", "sustechpoints", "--score_threshold", 0, "--track", "--out", project / "label"
    assert pcdet("predict", bag, "--ckpt", checkpoint, *flags).status == 0
    frames = read_project(project).frames
    assert [(frame.frame_id, frame.labels.track_ids[0]) for frame in frames] == [("000000", "1"), ("000002", "1")]


def test_the_example_node_publishes_tracks(predictor, points, monkeypatch):
    class Node:
        def __init__(self, name):
            self.declare_parameter = self.create_subscription = self.get_logger = MagicMock()
            self.create_publisher = lambda *_: MagicMock()

    ros = MagicMock(Node=Node, Detection3DArray=dict, MarkerArray=dict, set_message_fields=dict.update)
    packages = "sensor_msgs", "vision_msgs", "visualization_msgs"
    for name in ("rclpy", "rclpy.node", "rclpy.qos", "rosidl_runtime_py", *(f"{name}.msg" for name in packages)):
        monkeypatch.setitem(sys.modules, name, ros)
    monkeypatch.setattr(Predictor, "from_checkpoint", lambda _: predictor)
    monkeypatch.setattr(predictor, "suggested_thresholds", {"car": 0})
    node = runpy.run_path(ROOT / "examples" / "ros2_node.py")["Detector"]()
    for stamp in (START, START + PERIOD, START):  # the bag loops
        node.on_cloud(cloud_message(as_records(points), stamp))
        [published], _ = node.detections.publish.call_args
        assert json.loads(json.dumps(published)) == published  # only Python's own types
        assert published["detections"][0]["id"] == "1"
        assert published["detections"][0]["bbox"]["center"]["position"]["x"] == predictor(points).boxes[0, 0]


def test_a_kitti_checkpoint_without_a_profile_notices_a_drivers_intensities(points, tmp_path):
    experiment = tiny_experiment("")
    torch.save({"model_state": experiment.build_model().state_dict()}, tmp_path / "a.pth")
    command = "predict", write_recording(tmp_path / "drive.bag", [points]), "--cfg", TINY, "--ckpt", tmp_path / "a.pth"
    assert "KITTI's end at 1" in pcdet(*command, "--out", tmp_path).output
    assert "warning" not in pcdet(*command, "--out", tmp_path, "--intensity_range", 0, 255).output
