"""What users stored with a release opens whole. `make_files.py` wrote each release's files, at its commit."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.runs import pcdet
from pcdet.inference import Predictor
from tests.release.make_files import set_file_times

SCAN = "kitti/training/velodyne/000004.bin"


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*/files")), ids=lambda path: path.parent.name)
def stored(request, tmp_path, monkeypatch):
    """A copy of a release's files, as the working directory."""
    copy = Path(shutil.copytree(request.param, tmp_path / "files"))
    set_file_times(copy)
    monkeypatch.chdir(copy)
    return copy


def prepared_folders(root):
    return {path for path in root.rglob("pcdet_prepared/*") if path.is_dir()}


def test_a_checkpoint_gives_the_same_predictions(stored):
    file = stored / "predictions" / "000004.json"
    expected = json.loads(file.read_text())
    result = pcdet("predict", "--ckpt", "run/ckpt/best.pth", SCAN, "--score_threshold", 0, "--device", "cpu")
    assert result.status == 0  # without --overwrite, so the old file was recognised as pcdet's
    found = json.loads(file.read_text())
    assert file.stat().st_mtime > Path(SCAN).stat().st_mtime
    assert found.keys() >= expected.keys()
    for new, old in zip(found["objects"], expected["objects"], strict=True):
        assert new["name"] == old["name"]
        assert new["score"] == pytest.approx(old["score"], abs=1e-5)
        assert new["box"] == pytest.approx(old["box"], abs=2e-4)


def test_a_run_resumes_and_ends_where_the_release_did(stored):
    incidents = (stored / "run" / "incidents.jsonl").read_text()
    result = pcdet("train", "--cfg", "kitti.yaml", "--output_dir", "run", "--no_supervisor", "--device", "cpu")
    assert result.status == 0
    assert "checkpoint_epoch_19.pth" in result.output
    assert (stored / "run" / "incidents.jsonl").read_text().startswith(incidents)

    before = torch.load("run/ckpt/checkpoint_epoch_19.pth", weights_only=True)["model_state"]
    after = torch.load("run/ckpt/checkpoint_epoch_20.pth", weights_only=True)["model_state"]
    assert after["global_step"] == 40
    for name, values in json.loads((stored / "last_weights.json").read_text()).items():
        expected = torch.tensor(values)
        moved = (expected - before[name].flatten()).norm()
        assert (after[name].flatten() - expected).norm() < 0.01 * moved


def test_an_incident_is_replayed(stored):
    replay = "replay", "run", "--incident", 1, "--device", "cpu"
    assert "--set DATA_CONFIG.DATA_PATH" in pcdet(*replay).output  # the data has moved since
    assert "did you mean DATA_PATH" in pcdet(*replay, "--set", "DATA_CONFIG.DATA_PTH", "kitti").output
    result = pcdet(*replay, "--set", "DATA_CONFIG.DATA_PATH", "kitti")
    assert result.status == 0, result.output
    assert "000001" in result.output


@pytest.mark.parametrize("config", ["kitti.yaml", "nuscenes.yaml"])
def test_prepared_data_is_used_as_it_is(stored, config):
    folders = prepared_folders(stored)
    assert len(folders) == 5
    assert pcdet("prepare", "--cfg", config).status == 0
    assert prepared_folders(stored) == folders


@pytest.mark.parametrize("data", ["kitti", "nuscenes"])
def test_prepared_data_holds_what_would_be_prepared_today(stored, data):
    old = {path: np.load(path) for path in (stored / data).rglob("pcdet_prepared/*/*.npy")}
    for folder in prepared_folders(stored / data):
        shutil.rmtree(folder)
    assert pcdet("prepare", "--cfg", f"{data}.yaml").status == 0
    assert len(old) >= 18
    for path, values in old.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(np.load(path), values, atol=1e-5)
        else:
            np.testing.assert_array_equal(np.load(path), values)


def test_the_run_that_was_recorded_outside_the_project(shared, tmp_path, monkeypatch):
    copy = Path(shutil.copytree(shared / "released" / "2ac76e4", tmp_path / "released"))
    monkeypatch.chdir(copy)
    expected = json.loads(Path("expected.json").read_text())
    boxes, _, scores = Predictor.from_checkpoint("run/ckpt/best.pth", "cpu")(expected["scan"])
    count = len(expected["scores"])
    np.testing.assert_allclose(scores[:count], expected["scores"], atol=1e-6)
    np.testing.assert_allclose(boxes[:count], expected["boxes"], atol=1e-4)

    result = pcdet("train", "--cfg", "tiny.yaml", "--output_dir", "run", "--no_supervisor", "--device", "cpu")
    assert result.status == 0
    assert "checkpoint_epoch_29.pth" in result.output
    assert torch.load("run/ckpt/checkpoint_epoch_30.pth", weights_only=True)["epoch"] == 30
