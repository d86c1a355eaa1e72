"""A trained model's export is compared with its predictor in `tests/inference`, where that model is."""

import onnxruntime
import pytest

from harness.runs import BEVFUSION, drives_experiment, pcdet, tiny_experiment
from pcdet.errors import PcdetError
from pcdet.export.onnx_model import export_onnx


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


def test_a_sparse_model_says_why_it_cannot_be_exported(clean_run, tmp_path):
    result = pcdet("export", "--ckpt", clean_run.output / "ckpt" / "best.pth", "--out", tmp_path / "a.onnx")
    assert result.status == 1
    assert "ONNX has no operator for those" in result.output


def test_a_model_with_cameras_is_refused(tmp_path):
    experiment = tiny_experiment("", BEVFUSION)
    with pytest.raises(PcdetError, match="camera images"):
        export_onnx(experiment.build_model(), experiment, [], tmp_path / "a.onnx")
