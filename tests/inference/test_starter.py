"""The model that ships, on the demo's scenes, which come from another simulator than the one that it trained on."""

import json
import math

import numpy as np
import pytest
import torch

from harness.runs import ROOT, pcdet
from pcdet.checks.scan_profile import profile_of
from pcdet.config import load_config
from pcdet.config.yaml_format import plain
from pcdet.datasets.simulated.lidar import scan
from pcdet.datasets.simulated.street import random_street
from pcdet.datasets.town.scan import random_scan
from pcdet.evaluation import evaluate_lidar
from pcdet.experiment import Experiment
from pcdet.inference import Predictor, UnfamiliarScanWarning
from pcdet.io.checkpoints import read_checkpoint
from pcdet.models.starter import STARTER_FILE, pack_starter
from pcdet.ops import boxes_iou_bev
from pcdet.structures import Boxes
from pcdet.structures.geometry import rotation_from_angles

pytestmark = pytest.mark.filterwarnings("error::pcdet.inference.UnfamiliarScanWarning")
CONFIG = ROOT / "cfgs/simulated/starter.yaml"


@pytest.fixture(scope="module")
def starter():
    return Predictor.starter("cpu")


@pytest.fixture(scope="module")
def street():
    """A scan, and its cars that have 50 points."""
    rng = np.random.default_rng(3)
    scene = random_street(rng)
    points, hits, _ = scan(scene, rng)
    return points, scene.cars[hits >= 50]


def assert_finds(found, cars):
    """At the bird's-eye IoU of 0.5 by which the starter is scored."""
    assert len(cars) >= 4
    ious = boxes_iou_bev(torch.tensor(cars).float(), torch.tensor(found.boxes[found.names == "car"]).float())
    assert ious.amax(1).min() >= 0.5


def test_the_file_is_small_and_comes_from_the_shipped_config():
    assert STARTER_FILE.stat().st_size <= 5_000_000
    assert read_checkpoint(STARTER_FILE)["config"] == plain(load_config(CONFIG))


def test_it_finds_cars_whatever_the_intensities_and_the_grounds_height(starter, street):
    points, cars = street
    found = starter(points, "suggested")
    assert_finds(found, cars)
    for other in (points[:, :3], points * [1, 1, 1, 65535]):
        np.testing.assert_allclose(starter(other, "suggested").boxes, found.boxes, atol=1e-3)
    lifted = starter(points + np.array([0, 0, 300, 0]), "suggested")
    np.testing.assert_allclose(lifted.boxes - [0, 0, 300, 0, 0, 0, 0], found.boxes, atol=0.05)


def test_it_finds_each_class_in_new_scenes_of_its_town(starter):
    frames = [random_scan(np.random.default_rng([99, number]), math.pi) for number in range(12)]
    labels = [Boxes(frame.boxes, names=frame.names) for frame in frames]
    found = [Boxes.of(starter(frame.points)) for frame in frames]
    metrics = evaluate_lidar(labels, found, starter.class_names).metrics()
    assert metrics["car/AP_bev"] > 70
    assert min(metrics[f"{name}/AP_bev"] for name in ("pedestrian", "cyclist")) > 40


def test_a_tilted_sensor_and_another_unit_are_named_with_their_fixes(starter, street):
    points, cars = street
    level_from_sensor = rotation_from_angles(0, 0.35, 0)
    with pytest.warns(UnfamiliarScanWarning, match=r"(?s)tilted by (19|20)\..*add \S+ 0\.3[3-6]\d* 0 to --rotation"):
        starter(points[:, :3] @ level_from_sensor)
    levelling = Predictor.starter("cpu", rotation=(0, 0.35, 0), scale=0.001)
    found = levelling(1000 * points[:, :3] @ level_from_sensor, "suggested")
    found.boxes[:, :3] = found.boxes[:, :3] @ level_from_sensor.T
    found.boxes[:, :6] /= 1000
    assert_finds(found, cars)
    with pytest.warns(UnfamiliarScanWarning, match="--unit"):
        starter(1000 * points)


def test_a_frame_whose_ground_is_misjudged_does_not_widen_the_usual_tilt():
    profile = profile_of(Experiment(load_config(CONFIG), CONFIG).source(training=True))
    assert np.degrees(np.abs(profile["pitch"]).max()) > 10  # in one of its narrow views
    assert max(profile["tilt"]) < 4


def test_predict_and_show_need_no_checkpoint(starter, street, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    points = street[0][: len(street[0]) // 15 * 15]  # so that the file's size leaves its width open
    points.tofile("a.bin")
    result = pcdet("predict", "a.bin")
    assert result.status == 0
    assert "Using the starter model" in result.output
    objects = json.loads((tmp_path / "predictions/a.json").read_text())["objects"]
    np.testing.assert_allclose([each["box"] for each in objects], starter(points, "suggested").boxes, atol=1e-3)

    assert f"{len(objects)} detections" in pcdet("show", "--starter", "a.bin").output
    assert "0 detections" in pcdet("show", "a.bin").output
    refusal = pcdet("predict", "a.bin", "--cfg", CONFIG)
    assert (refusal.status, "no trained weights" in refusal.output) == (1, True)


def test_training_and_packing_give_a_starter(tmp_path, street):
    frames = "DATA_CONFIG.FRAMES", "{train: 8, test: 2}", "DATA_CONFIG.FIELD_OF_VIEW", 40, "MODEL.PRETRAINED", "starter"
    result = pcdet("train", "--cfg", CONFIG, "--output_dir", tmp_path, "--no_supervisor", "--set", *frames)
    assert result.status == 0, result.output
    pack_starter(tmp_path / "ckpt/best.pth", tmp_path / "packed.pth")
    assert str(ROOT).encode() not in (tmp_path / "packed.pth").read_bytes()
    whole, packed = (Predictor.from_checkpoint(tmp_path / name, "cpu") for name in ("ckpt/best.pth", "packed.pth"))
    assert packed.suggested_thresholds == whole.suggested_thresholds
    np.testing.assert_allclose(packed(street[0]).scores[:3], whole(street[0]).scores[:3], atol=0.02)
