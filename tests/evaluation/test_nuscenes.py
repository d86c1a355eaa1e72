import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

from harness.nuscenes_tables import VERSION, write_tables
from harness.runs import SUPPORT, drives_experiment, pcdet
from pcdet.datasets.nuscenes.catalogue import read_catalogue
from pcdet.evaluation.evaluator import Evaluator
from pcdet.evaluation.nuscenes.metric import evaluate_nuscenes
from pcdet.io.nuscenes_boxes import GlobalBoxes, read_results


def evaluate_file(tables, results, *more):
    return pcdet("evaluate", "--metric", "nuscenes", "--labels", tables, "--predictions", results, *more)


def score(tables, results):
    result = evaluate_file(tables, results, "--json", tables / "m.json")
    assert result.status == 0, result.output
    return json.loads((tables / "m.json").read_text())


def flat(summary):
    """The devkit's summary under pcdet's keys."""
    figures = {"mAP": summary["mean_ap"], "NDS": summary["nd_score"], **summary["tp_errors"]}
    figures |= {f"{name}/AP": ap for name, ap in summary["mean_dist_aps"].items()}
    for name, aps in summary["label_aps"].items():
        figures |= {f"{name}/AP_{distance}m": ap for distance, ap in aps.items()}
    for name, errors in summary["label_tp_errors"].items():
        figures |= {f"{name}/{term}": error for term, error in errors.items()}
    return {key: value for key, value in figures.items() if not np.isnan(value)}


def test_generated_tables_score_what_the_devkit_gave(tmp_path):
    expected = {
        "mAP": 0.24913924,
        "NDS": 0.29189118,
        "trans_err": 0.60204742,
        "scale_err": 0.36122036,
        "orient_err": 1.55052294,
        "vel_err": 0.54738915,
        "attr_err": 0.81612748,
        "bicycle/AP": 0.46505167,
        "barrier/orient_err": 0.81342963,
    }
    metrics = score(tmp_path / VERSION, write_tables(tmp_path, seed=0))
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def labels_from_centres(samples):
    """AP needs no size, heading, velocity or attribute."""
    numbers = []
    boxes = []
    for number, sample in enumerate(samples):
        numbers += [number] * len(sample["boxes"])
        boxes += sample["boxes"]
    return GlobalBoxes(
        samples=np.array(numbers),
        names=np.array([box["name"] for box in boxes]),
        translation=np.array([box["translation"] for box in boxes]),
        size=np.ones((len(boxes), 3)),
        rotation=np.ones((len(boxes), 4)),
        velocity=np.ones((len(boxes), 2)),
        attributes=np.full(len(boxes), ""),
        scores=np.array([box["num_pts"] for box in boxes]),
    )


def test_real_results_have_the_devkits_aps(shared):
    folder = shared / "data" / "nuscenes"
    tokens, detections = read_results(folder / "results_nusc.json")
    by_token = json.loads((folder / "ground_truth_centres.json").read_text())
    samples = [by_token[token] for token in tokens]
    ego_positions = np.array([sample["ego_translation"] for sample in samples])
    metrics = evaluate_nuscenes(labels_from_centres(samples), detections, ego_positions).metrics()

    for key, expected in flat(json.loads((folder / "metrics_summary.json").read_text())).items():
        if key.startswith(("car/AP", "truck/AP", "bus/AP")):
            assert metrics[key] == pytest.approx(expected, abs=1e-6), key


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda boxes: boxes[0].update(detection_name="tram"), "'tram' is not one of its ten classes"),
        (lambda boxes: boxes[0].pop("size"), "'size' is missing"),
        (lambda boxes: boxes[0].update(detection_score=float("nan")), "not finite"),
        (lambda boxes: boxes.extend(boxes * 500), "the benchmark allows 500"),
    ],
)
def test_a_bad_result_file_is_named(tmp_path, change, message):
    path = write_tables(tmp_path, seed=0)
    content = json.loads(path.read_text())
    change(content["results"]["scene-0103/2"])
    path.write_text(json.dumps(content))
    result = evaluate_file(tmp_path / VERSION, path)
    assert result.status == 1
    assert "results.json" in result.output
    assert message in result.output


@pytest.fixture
def devkit(tmp_path):
    """`make devkit-check` makes its environment."""
    python = os.environ.get("PCDET_DEVKIT_PYTHON")
    if not python:
        pytest.skip("PCDET_DEVKIT_PYTHON is not set")

    def compare_readers(root, version, *results):
        subprocess.run([python, SUPPORT / "devkit_oracle.py", root, version, tmp_path / "a.json", *results], check=True)
        answer = json.loads((tmp_path / "a.json").read_text())
        infos = read_catalogue(root / version, 4).infos
        assert infos.tokens.tolist() == list(answer["samples"])
        for row, sample in enumerate(answer["samples"].values()):
            expected = np.reshape(sample.pop("boxes"), (-1, 9)).astype(np.float32)
            np.testing.assert_allclose(infos.boxes[slice(*infos.box_starts[row : row + 2])], expected, atol=1e-6)
            for key, values in sample.items():
                np.testing.assert_allclose(getattr(infos, key)[row], values, atol=1e-6, rtol=0)
        if not results:
            return None
        return flat(answer["metrics"])

    return compare_readers


@pytest.mark.parametrize("seed", range(4))
def test_the_devkit_agrees_on_generated_tables(devkit, tmp_path, seed):
    results = write_tables(tmp_path, seed)
    assert score(tmp_path / VERSION, results) == pytest.approx(devkit(tmp_path, VERSION, results, "mini_val"), abs=1e-6)


def test_the_devkit_agrees_on_lyft(devkit, shared, tmp_path):
    root = shutil.copytree(shared / "data" / "lyft" / "v1.01-train", tmp_path / "lyft")
    devkit(root, "v1.01-train")


def test_the_devkit_agrees_on_a_submission_for_simulated_drives(devkit, drives, tmp_path):
    metrics = evaluate_labels(drives, tmp_path, noise=0.3)
    version = "v1.0-trainval"
    results = tmp_path / "final_result" / "data" / "results_nusc.json"
    expected = devkit(drives / version, version, results, "val")
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def evaluate_labels(root, folder, noise):
    """Scores the labels as detections, after adding noise to every number."""
    experiment = drives_experiment(root)
    evaluator = Evaluator(experiment.build_model(), experiment.samples(False), 1)
    rng = np.random.default_rng(0)
    detections = []
    for index in range(len(evaluator.source)):
        gt_boxes, _ = evaluator.source.labels(index)
        boxes = torch.from_numpy(gt_boxes + rng.normal(0, noise, gt_boxes.shape).astype(np.float32))
        scores = torch.rand(len(boxes))
        detections.append({"pred_boxes": boxes, "pred_scores": scores, "pred_labels": torch.ones(len(boxes)).long()})
    return evaluator.score(detections, folder)


def test_the_labels_as_detections_are_perfect_in_the_global_frame(drives, tmp_path):
    metrics = evaluate_labels(drives, tmp_path, noise=0)
    assert metrics["car/AP"] == pytest.approx(1)
    errors = [metrics[f"car/{term}_err"] for term in ("trans", "scale", "orient", "vel", "attr")]
    assert errors == pytest.approx([0] * 5, abs=1e-4)
