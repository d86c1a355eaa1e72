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


def score(root, results):
    result = pcdet(
        "evaluate", "--metric", "nuscenes", "--labels", root, "--predictions", results, "--json", root / "m.json"
    )
    assert result.status == 0, result.output
    return json.loads((root / "m.json").read_text())


def flat(summary):
    figures = {"mAP": summary["mean_ap"], "NDS": summary["nd_score"], **summary["tp_errors"]}
    figures |= {f"{name}/AP": value for name, value in summary["mean_dist_aps"].items()}
    figures |= {f"{name}/AP_{key}m": v for name, own in summary["label_aps"].items() for key, v in own.items()}
    figures |= {f"{name}/{key}": v for name, own in summary["label_tp_errors"].items() for key, v in own.items()}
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


def test_real_results_have_the_devkits_aps(shared):
    folder = shared / "data" / "nuscenes"
    tokens, found = read_results(folder / "results_nusc.json")
    samples = json.loads((folder / "ground_truth_centres.json").read_text())
    rows = [(number, box) for number, token in enumerate(tokens) for box in samples[token]["boxes"]]
    columns = {key: np.array([box[key] for _, box in rows]) for key in ("name", "translation", "num_pts")}
    unknown = np.ones((len(rows), 3)), np.ones((len(rows), 4)), np.ones((len(rows), 2)), np.full(len(rows), "")
    labels = GlobalBoxes(
        np.array([row[0] for row in rows]), columns["name"], columns["translation"], *unknown, columns["num_pts"]
    )
    metrics = evaluate_nuscenes(
        labels, found, np.array([samples[token]["ego_translation"] for token in tokens])
    ).metrics()
    expected = flat(json.loads((folder / "metrics_summary.json").read_text()))
    for key in (key for key in expected if key.startswith(("car/AP", "truck/AP", "bus/AP"))):
        assert metrics[key] == pytest.approx(expected[key], abs=1e-6), key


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
    content = json.loads((path := write_tables(tmp_path, seed=0)).read_text())
    change(content["results"]["scene-0103/2"])
    path.write_text(json.dumps(content))
    result = pcdet("evaluate", "--metric", "nuscenes", "--labels", tmp_path / VERSION, "--predictions", path)
    assert (result.status, "results.json" in result.output, message in result.output) == (1, True, True)


@pytest.fixture
def devkit(tmp_path):
    """`make devkit-check` makes its environment."""
    if not (python := os.environ.get("PCDET_DEVKIT_PYTHON")):
        pytest.skip("PCDET_DEVKIT_PYTHON is not set")

    def compare_readers(root, version, *results):
        subprocess.run([python, SUPPORT / "devkit_oracle.py", root, version, tmp_path / "a.json", *results], check=True)
        answer, infos = json.loads((tmp_path / "a.json").read_text()), read_catalogue(root / version, 4).infos
        assert infos.tokens.tolist() == list(answer["samples"])
        for row, sample in enumerate(answer["samples"].values()):
            expected = np.reshape(sample.pop("boxes"), (-1, 9)).astype(np.float32)
            np.testing.assert_allclose(infos.boxes[slice(*infos.box_starts[row : row + 2])], expected, atol=1e-6)
            for key, values in sample.items():
                np.testing.assert_allclose(getattr(infos, key)[row], values, atol=1e-6, rtol=0)
        return flat(answer["metrics"]) if results else None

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
    version, results = "v1.0-trainval", tmp_path / "final_result" / "data" / "results_nusc.json"
    expected = devkit(drives / version, version, results, "val")
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def evaluate_labels(root, folder, noise):
    experiment, rng = drives_experiment(root), np.random.default_rng(0)
    evaluator, found = Evaluator(experiment.build_model(), experiment.samples(False), 1), []
    for boxes, _ in map(evaluator.source.labels, range(len(evaluator.source))):
        boxes = torch.from_numpy(boxes + rng.normal(0, noise, boxes.shape).astype(np.float32))
        found.append(
            {"pred_boxes": boxes, "pred_scores": torch.rand(len(boxes)), "pred_labels": torch.ones(len(boxes)).long()}
        )
    return evaluator.score(found, folder)


def test_the_labels_as_detections_are_perfect_in_the_global_frame(drives, tmp_path):
    metrics = evaluate_labels(drives, tmp_path, noise=0)
    assert metrics["car/AP"] == pytest.approx(1)
    assert [metrics[f"car/{term}_err"] for term in ("trans", "scale", "orient", "vel", "attr")] == pytest.approx(
        [0] * 5, abs=1e-4
    )
