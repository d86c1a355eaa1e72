import json
import pickle
import shutil

import numpy as np
import pytest
import torch

from harness.faults import Faults
from harness.runs import pcdet, tiny_experiment
from pcdet.evaluation.evaluator import Evaluator


def evaluate(runner, trained, *more, faults=()):
    """Runs `pcdet test`, and returns its result, its records and its metrics."""
    injected = Faults([fault | {"evaluating": True} for fault in faults], runner.folder)
    try:
        result = pcdet("test", "--ckpt", trained.output / "ckpt" / "checkpoint_epoch_3.pth", *runner.arguments(*more))
    finally:
        injected.remove()
    [folder] = runner.output.glob("eval/epoch_3/*/default")
    records = pickle.loads((folder / "result.pkl").read_bytes())
    metrics = json.loads((folder / "metrics.json").read_text())
    return result, records, metrics


def test_the_labels_as_detections_score_100_and_so_do_their_files(scenes, tmp_path):
    (tmp_path / "kitti" / "ImageSets").mkdir(parents=True)
    shutil.copytree(scenes / "training", tmp_path / "kitti" / "training")
    (tmp_path / "kitti" / "ImageSets" / "val.txt").write_text("\n".join(f"{frame:06}" for frame in range(12)))
    experiment = tiny_experiment(tmp_path / "kitti")
    evaluator = Evaluator(experiment.build_model(), experiment.samples(False), 1)
    detections = []
    for index in range(12):
        boxes = torch.from_numpy(evaluator.source.labels(index)[0])
        scores = torch.rand(len(boxes))
        detections.append({"pred_boxes": boxes, "pred_scores": scores, "pred_labels": torch.ones(len(boxes)).long()})

    metrics = evaluator.score(detections, tmp_path)
    assert [metrics[f"Car_{kind}/hard_R40"] for kind in ("3d", "bev", "image", "aos")] == pytest.approx([100] * 4)
    assert metrics["recall/rcnn_0.7"] == 1

    folders = "--labels", scenes / "training" / "label_2", "--predictions", tmp_path / "final_result" / "data"
    assert pcdet("evaluate", "--metric", "kitti", *folders, "--json", tmp_path / "again.json").status == 0
    again = json.loads((tmp_path / "again.json").read_text())
    assert again == pytest.approx({key: value for key, value in metrics.items() if key.startswith("Car")})


def test_a_batch_that_does_not_fit_is_split_with_the_same_result(runner, clean_run):
    _, expected, _ = evaluate(runner, clean_run, "--batch_size", 1)
    result, records, _ = evaluate(runner, clean_run, "--batch_size", 4, faults=[{"kind": "oom", "frames_above": 1}])
    assert result.status == 0
    assert "-> split" in result.output
    np.testing.assert_equal(records, expected)


@pytest.mark.parametrize("kind", ["oom", "nan"])
def test_empty_unreadable_and_failing_frames_count_as_no_detections(runner, clean_run, kitti, kind):
    runner.data = kitti
    (kitti / "training" / "velodyne" / "000008.bin").write_bytes(b"")
    (kitti / "training" / "velodyne" / "000009.bin").write_bytes(b"cut off")
    result, records, metrics = evaluate(runner, clean_run, faults=[{"kind": kind, "frame": "000010"}])
    assert [len(record["score"]) for record in records] == [0, 0, 0, 10]
    assert metrics["frames/total"] == 4
    assert metrics["frames/empty_or_failed"] == 3
    assert result.status == 1
    assert "000009.bin: the scan is cut off" in result.output


def test_the_test_split_gives_files_and_no_ap(runner, clean_run, kitti):
    runner.data = kitti
    shutil.copytree(kitti / "training", kitti / "testing", ignore=shutil.ignore_patterns("label_2", "planes"))
    result, records, metrics = evaluate(runner, clean_run, "--set", "DATA_CONFIG.DATA_SPLIT.test", "test")
    assert result.status == 0
    assert len(records) == 12
    assert "Car_3d/moderate_R40" not in metrics
    assert len(list(runner.output.glob("eval/epoch_3/test/default/final_result/data/*.txt"))) == 12


def test_openpcdets_checkpoint_gives_its_boxes_and_ap(shared, tmp_path):
    folder = shared / "reference" / "training"
    files = "--cfg", folder / "second_mini.yaml", "--ckpt", folder / "checkpoint_epoch_20.pth"
    data = "--set", "DATA_CONFIG.DATA_PATH", shared / "data" / "kitti"
    result = pcdet("test", *files, "--device", "cpu", "--output_dir", tmp_path, *data)
    assert result.status == 0
    assert "warning" not in result.output

    [results] = tmp_path.glob("eval/epoch_20/val/default")
    metrics = json.loads((results / "metrics.json").read_text())
    expected = json.loads((folder / "expected.json").read_text())["metrics"]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=0.01)

    stored = np.load(folder / "detections.npz")
    for record in pickle.loads((results / "result.pkl").read_bytes()):
        reference = stored[record["frame_id"]]
        np.testing.assert_allclose(record["boxes_lidar"], reference[:, :7], atol=2e-3, rtol=1e-3)
        np.testing.assert_allclose(record["score"], reference[:, 7], atol=5e-4)
