"""A trained model's export is compared with its predictor in `tests/inference`, where that model is."""

import numpy as np
import onnxruntime
import pytest

from harness.runs import BEVFUSION, ROOT, drives_experiment, tiny_experiment
from pcdet.errors import PcdetError
from pcdet.export.onnx_model import export_onnx
from pcdet.export.whole_model import _distances_to_nearest
from pcdet.inference import Prediction


def test_dynamic_pillars_with_a_centre_head_are_exported_and_a_wrong_file_is_not(tmp_path, monkeypatch):
    experiment = drives_experiment("")
    assert export_onnx(experiment.build_model(), experiment, [], tmp_path / "a.onnx") < 1e-3

    run = onnxruntime.InferenceSession.run

    def run_wrongly(*arguments):
        return [output + 0.01 for output in run(*arguments)]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run_wrongly)
    with pytest.raises(PcdetError, match="nothing was written"):
        export_onnx(experiment.build_model(), experiment, [], tmp_path / "b.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]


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
