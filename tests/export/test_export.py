"""A trained model's export is compared with its predictor in `tests/inference`, where that model is."""

from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch

from harness.runs import BEVFUSION, ROOT, drives_experiment, tiny_experiment
from pcdet.errors import PcdetError
from pcdet.export.onnx_model import _difference, export_onnx
from pcdet.export.whole_model import _distances_to_nearest
from pcdet.inference import Prediction


def test_dynamic_pillars_with_a_centre_head_are_exported_and_a_wrong_file_is_not(tmp_path, monkeypatch, caplog):
    experiment = drives_experiment("")
    model = experiment.build_model()
    model.dense_head.mirrors = ((1, -1),)
    assert export_onnx(model, experiment, [], tmp_path / "a.onnx") < 1e-3
    assert "leaves out the config's flip testing" in caplog.text
    assert model.dense_head.mirrors == ((1, -1),)

    run = onnxruntime.InferenceSession.run

    def run_wrongly(*arguments):
        return [output + 0.01 for output in run(*arguments)]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run_wrongly)
    with pytest.raises(PcdetError, match="nothing was written"):
        export_onnx(experiment.build_model(), experiment, [], tmp_path / "b.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]


@pytest.mark.parametrize(("last_score", "first_x", "difference"), [(0, 1, 0), (0.25, 1, 0.25), (0, 1.5, 0.5)])
def test_a_files_padding_may_hold_any_box_and_no_score(last_score, first_x, difference):
    graph = mock.Mock(return_value=(torch.ones(2, 7), torch.tensor([[0.5], [0]])))
    boxes = np.array([[first_x] + [1] * 6, [9] * 7, [9] * 7], float)
    session = mock.Mock(run=lambda *_: (boxes, np.array([[0.5], [0], [last_score]])))
    assert _difference(graph, session, {}) == difference


def test_a_second_stage_is_refused(tmp_path):
    experiment = tiny_experiment("", ROOT / "cfgs/kitti_models/second_iou.yaml")
    with pytest.raises(PcdetError, match="second stage"):
        export_onnx(experiment.build_model(), experiment, [], tmp_path / "a.onnx")


def test_a_model_with_cameras_is_refused(tmp_path):
    experiment = tiny_experiment("", BEVFUSION)
    with pytest.raises(PcdetError, match="camera images"):
        export_onnx(experiment.build_model(), experiment, [], tmp_path / "a.onnx")


def test_boxes_with_velocities_are_compared_with_an_empty_scans():
    none = Prediction(np.zeros((0, 7)), np.zeros(0, str), np.zeros(0))
    one = Prediction(np.ones((1, 9)), np.array(["car"]), np.ones(1))
    assert _distances_to_nearest(none, one, 1).tolist() == []
    assert _distances_to_nearest(one, none, 1).tolist() == [np.inf]
    assert _distances_to_nearest(one, one._replace(boxes=one.boxes + np.eye(9)[8]), 1).tolist() == [1]
