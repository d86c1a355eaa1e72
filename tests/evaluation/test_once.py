"""ONCE's metric with its quirks, by hand and against its evaluator's figures."""

import json
import math
import pickle

import numpy as np
import pytest

from pcdet.evaluation.once.files import evaluate_result_file
from pcdet.evaluation.once.metric import OnceMetric, evaluate_once
from pcdet.structures import Boxes


def frame(*objects):
    """Each is a name, x, y and a heading. The first scores best."""
    boxes = np.array([[x, y, 0, 5, 1, 2, heading] for _, x, y, heading in objects], float).reshape(-1, 7)
    return Boxes(boxes, names=np.array([entry[0] for entry in objects], str), scores=1 / (1 + np.arange(len(boxes))))


def score(labels, detections, key="AP_Vehicle/overall", **keys):
    return evaluate_once([frame(*labels)], [frame(*detections)], OnceMetric.model_validate(keys))[key]


def test_one_match_serves_every_recall_up_to_its_own():
    cars = [("Car", 10, 0, 0), ("Truck", 20, 0, 0)]
    assert score(cars, cars) == 100
    assert score(cars, cars[:1]) == 50
    assert score(cars, [("Car", 0, 9, 0), *cars]) == pytest.approx(200 / 3)
    assert score(cars, []) == 0
    assert score(cars, cars, "AP_mean/0-30m") == pytest.approx(100 / 3)


def test_vehicles_are_one_class_unless_they_are_scored_apart():
    arguments = [("Bus", 10, 0, 0)], [("Car", 10, 0, 0)]
    assert score(*arguments) == 100
    assert score(*arguments, "AP_Bus/overall", SEPARATE_VEHICLES=True) == 0


@pytest.mark.parametrize(("heading", "expected"), [(math.pi, 0), (2 * math.pi, 100), (3 * math.pi, 100)])
def test_a_reversed_box_counts_only_beyond_a_whole_turn(heading, expected):
    assert score([("Car", 10, 0, 0)], [("Car", 10, 0, heading)]) == expected


def test_footprints_turn_the_wrong_way_unless_asked():
    arguments = [("Car", 10, 0, math.pi / 4)], [("Car", 10.3, 0.3, math.pi / 4)]
    assert score(*arguments) == 0
    assert score(*arguments, TRUE_OVERLAP=True) == 100


def test_a_label_of_any_class_outside_the_band_uses_up_a_detection():
    car = ("Car", 10, 0, 0)
    assert score([car, ("Cyclist", 30.1, 0, 0)], [("Car", 29.9, 0, 0), car], "AP_Vehicle/0-30m") == 100
    assert score([car, ("Cyclist", 29.8, 0, 0)], [("Car", 29.9, 0, 0), car], "AP_Vehicle/0-30m") == 50


def test_the_official_figures(shared, tmp_path):
    folder = shared / "data" / "once" / "metric"
    (tmp_path / "result.pkl").write_bytes(pickle.dumps(json.loads((folder / "detections.json").read_text())[::-1]))
    keys = {
        "official": {},
        "true_overlap": {"TRUE_OVERLAP": True},
        "official_five_classes": {"SEPARATE_VEHICLES": True},
    }
    for variant, expected in json.loads((folder / "expected.json").read_text()).items():
        metrics = evaluate_result_file(folder, tmp_path / "result.pkl", None, OnceMetric.model_validate(keys[variant]))
        assert metrics == pytest.approx(expected, abs=1e-3)
