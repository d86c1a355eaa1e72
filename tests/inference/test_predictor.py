"""A checkpoint alone gives the boxes that validation and the exported model give."""

import json
import pickle
import re

import numpy as np
import onnxruntime
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.runs import pcdet
from pcdet.errors import ConfigError
from pcdet.inference import Cloud, Predictor, UnfamiliarScanWarning
from pcdet.inference.writers import read_prediction
from pcdet.ops import voxelize

pytestmark = pytest.mark.filterwarnings("error::pcdet.inference.UnfamiliarScanWarning")


def test_validation_gives_figures_and_pictures(run):
    metrics = json.loads((run / "metrics.json").read_text())
    assert {"mAP", "car/AP_distance", "Car_bev/easy_R40"} <= metrics.keys()
    pictures = EventAccumulator(str(run / "tensorboard")).Reload().Tags()["images"]
    assert sorted(pictures) == ["val/precision_recall", "val/preview"]


def test_a_checkpoint_alone_gives_validations_boxes_in_the_scans_coordinates(run, checkpoint, predictor, own_data):
    results_file = next(run.glob("eval/*/*/val/result.pkl"))
    record = pickle.loads(results_file.read_bytes())[0]
    scan_file = own_data / "points" / f"{record['frame_id']}.npy"
    points = np.load(scan_file)
    with_a_nan = torch.from_numpy(np.vstack([points, np.full(4, np.nan)]))
    for scan in (scan_file, points, with_a_nan):
        np.testing.assert_allclose(predictor(scan).boxes[:, :6], record["boxes_lidar"][:, :6], atol=1e-4)

    shift = np.array([5e5, 54e5, 300])
    origin = predictor.data_settings.scans.origin + shift
    surveyors = Predictor.from_checkpoint(checkpoint, origin=tuple(origin), intensity_range=(0, 510))
    surveyed_scan = np.column_stack([points[:, :3] + shift, 2 * points[:, 3]])
    prediction = surveyors(surveyed_scan, score_threshold=record["score"][2] - 1e-6)
    np.testing.assert_allclose(prediction.boxes[:3, :3] - shift, record["boxes_lidar"][:3, :3], atol=1e-3)
    assert len(prediction.scores) < len(record["score"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda points: points + np.array([0, 0, 0.9, 0]), r"ground is at z = 0\.[89]"),
        (lambda points: points * [1, 1, 1, 256], "--intensity_range"),
        (lambda points: points[:, :3], "--intensity_range"),
        (lambda points: points[::20], "fine-tune"),
        (lambda points: points * [1000, 1000, 1, 1], "0% of its"),
        (lambda points: points[:0], "0% of its 0 points"),
    ],
)
def test_an_unfamiliar_scan_draws_a_warning(predictor, own_data, change, message):
    with pytest.warns(UnfamiliarScanWarning) as caught:
        predictor(change(np.load(own_data / "points" / "000000.npy")))
    assert any(re.search(message, str(warning.message)) for warning in caught)


def test_the_exported_model_gives_the_predictors_best_box(checkpoint, predictor, own_data, tmp_path):
    result = pcdet("export", "--ckpt", checkpoint, "--out", tmp_path / "a.onnx")
    assert result.status == 0, result.output
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    layout = predictor.model.layout

    whole_scan = np.load(own_data / "points" / "000001.npy")
    for scan in (whole_scan, whole_scan[::2]):
        points, origin = predictor.place(Cloud.from_columns(scan))
        voxels = voxelize(torch.from_numpy(points), layout.grid, *layout.voxel_caps)
        inputs = {
            "voxels": voxels.points.numpy(),
            "voxel_num_points": voxels.counts.numpy(),
            "voxel_coords": torch.nn.functional.pad(voxels.coords, (1, 0)).numpy(),
        }
        boxes, scores = session.run(None, inputs)

        prediction = predictor(scan)
        assert scores.max() == pytest.approx(prediction.scores[0], abs=1e-5)
        errors = np.abs(boxes[:, :6] + np.pad(origin, (0, 3)) - prediction.boxes[0, :6]).max(1)
        assert errors.min() < 1e-3


def test_half_precision_gives_nearly_the_same_scores_and_warming_up_changes_nothing(checkpoint, predictor, own_data):
    scan = next((own_data / "points").iterdir())
    expected = predictor(scan)
    half = Predictor.from_checkpoint(checkpoint, "cpu", precision="bfloat16")
    types = []
    half.model.dense_head.conv_cls.register_forward_hook(lambda _, __, output: types.append(output.dtype))
    half.warm_up()
    found = half(scan)
    assert types == [torch.bfloat16] * 2
    assert found.scores.dtype == np.float32
    assert found.scores[0] == pytest.approx(expected.scores[0], rel=0.1)

    predictor.warm_up()
    np.testing.assert_equal(predictor(scan), expected)
    with pytest.raises(ConfigError, match="float16"):
        Predictor.from_checkpoint(checkpoint, "cpu", precision="half")


def test_every_form_of_a_scan_alone_and_in_a_list(predictor, own_data):
    file = own_data / "points" / "000001.npy"
    points = np.load(file)[:, :4]
    padded = np.vstack([points, np.full((-len(points) % 8, 4), np.nan, points.dtype)])
    records = np.rec.fromarrays([*padded.T[::-1], np.full(len(padded), "a")], names="Intensity,z,y,x,note")
    forms = [file, predictor.read(file), padded.reshape(8, -1, 4), records, records.reshape(8, -1), points[:0]]
    expected = predictor(points.tolist())
    with pytest.warns(UnfamiliarScanWarning, match="0 points"):
        *found, empty = predictor(forms)
    assert len(empty.boxes) == 0
    assert predictor([]) == []
    for prediction in [*found, predictor(records)]:
        np.testing.assert_allclose(prediction.boxes[:3], expected.boxes[:3], atol=1e-4)


def test_thresholds_by_class_and_a_result_that_is_saved_and_drawn(predictor, own_data, tmp_path):
    scan = own_data / "points" / "000001.npy"
    best = predictor(scan, {"car": predictor(scan).scores[1]})
    assert len(best.boxes) == 2
    with pytest.raises(ConfigError, match="threshold for Car"):
        predictor(scan, {"Car": 0.5})
    best.save(tmp_path / "a.json", scan)
    np.testing.assert_allclose(read_prediction(tmp_path / "a.json").objects.boxes, best.boxes, atol=1e-4)
    best.draw(scan, tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
