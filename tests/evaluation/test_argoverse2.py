"""Argoverse 2's metric, by hand and against `av2`'s figures."""

import json
import math

import numpy as np
import pytest

from harness.recordings import write_argoverse2_log
from pcdet.datasets.argoverse2.logs import log_names, read_annotations
from pcdet.evaluation.argoverse2 import files
from pcdet.evaluation.argoverse2.metric import Log, evaluate_argoverse2
from pcdet.evaluation.argoverse2.region import Region
from pcdet.structures import Boxes


def buses(xs, size=(8, 2, 3), heading=0, **fields):
    boxes = np.array([[x, 0, 0, *size, heading] for x in xs], float).reshape(-1, 7)
    fields = {name: np.array(values) for name, values in fields.items()}
    return Boxes(boxes, names=np.full(len(xs), "BUS"), times=np.zeros(len(xs), int), **fields)


def everywhere(objects):
    return np.ones(len(objects), bool)


def score(labels, detections, is_in_region=everywhere, **options):
    return evaluate_argoverse2([Log(labels, detections, is_in_region)], **options)


def test_errors_and_the_composite_score():
    metrics = score(buses([10]), buses([10.75], size=(4, 2, 6), heading=2 * math.pi - 1, scores=[0.5]))
    errors = [0.75, 0.75, 1]
    assert [metrics[f"BUS/{name}"] for name in ("AP", "ATE", "ASE", "AOE")] == pytest.approx([0.75, *errors])
    assert metrics["BUS/CDS"] == pytest.approx(0.75 * np.mean(1 - np.array(errors) / [2, 1, math.pi]))
    assert metrics["AVERAGE_METRICS/AP"] == pytest.approx(0.75 / 26)
    assert (metrics["DOG/AP"], metrics["DOG/ATE"]) == (0, 2)


def test_a_far_detection_blocks_its_nearest_label():
    assert score(buses([10]), buses([60, 10], scores=[0.9, 0.8]))["BUS/AP"] == 0


def test_the_hundred_best_are_chosen_before_the_region_is_applied():
    def in_front(objects):
        return objects.boxes[:, 0] > 0

    for decoys, expected in ((99, 1), (100, 0)):
        detections = buses([-50] * decoys + [10], scores=[0.9] * decoys + [0.1])
        assert score(buses([10]), detections, in_front)["BUS/AP"] == expected


def test_the_range_and_the_mean_can_be_openpcdets():
    arguments = buses([160]), buses([160], scores=[0.5])
    assert score(*arguments)["BUS/AP"] == 0
    assert score(*arguments, max_range=200, only_labelled_categories=True)["AVERAGE_METRICS/AP"] == 1


def test_the_region_has_a_margin_except_at_the_rasters_edge(tmp_path):
    write_argoverse2_log(tmp_path)
    poses = np.tile(np.eye(4), (4, 1, 1))
    poses[:, :2, 3] = 100, 50
    assert Region(tmp_path).holds(buses([0, 28.8, 29.2, -25]).boxes, poses).tolist() == [True, True, False, False]


def test_the_official_figures(shared):
    folder = shared / "data" / "argoverse2" / "metric"
    detections, log_ids = files._read_submission(folder / "detections.feather")

    def logs(has_region):
        for name in log_names(folder / "val"):
            log = folder / "val" / name
            labels = read_annotations(log)
            test = files.region_test(log, Region(log)) if has_region else everywhere
            yield Log(labels[labels.num_points > 0], detections[detections.logs == log_ids.index(name)], test)

    results = {
        "official": files.evaluate_submission(folder / "val", folder / "detections.feather", None),
        "without_roi": evaluate_argoverse2(logs(False)),
        "range_200": evaluate_argoverse2(logs(True), 200),
    }
    for variant, rows in json.loads((folder / "expected.json").read_text()).items():
        expected = {f"{name}/{figure}": value for name, row in rows.items() for figure, value in row.items()}
        assert results[variant] == pytest.approx(expected, abs=1e-5)
