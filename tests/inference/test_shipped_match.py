"""A checkpoint without a config, as OpenPCDet writes them."""

import json

import numpy as np
import pytest
import torch

from harness.runs import ROOT, pcdet
from pcdet.config import load_config
from pcdet.errors import CheckpointError
from pcdet.experiment import Experiment
from pcdet.inference import Predictor
from pcdet.sparse import SparseConvolution


def publish(name, path, changes=()):
    """In the layout of spconv 1, and without the counters that old files lack."""
    model = Experiment(load_config(ROOT / "cfgs" / name, changes), ROOT).build_model()
    weights = {key: value for key, value in model.state_dict().items() if "num_batches" not in key}
    for key, layer in model.named_modules():
        if isinstance(layer, SparseConvolution):
            weights[f"{key}.weight"] = layer.weight.detach().movedim(0, -1)
    torch.save({"model_state": weights}, path)
    return path


def test_the_one_config_that_fits_is_used_and_named_with_what_it_assumes(tmp_path, caplog):
    predictor = Predictor.from_checkpoint(publish("kitti_models/second.yaml", tmp_path / "second_7862.pth"), "cpu")
    [warning] = caplog.messages
    for part in ("cfgs/kitti_models/second.yaml", "70.4", "[0.05, 0.05, 0.1]", "Car, Pedestrian, Cyclist", "--cfg"):
        assert part in warning
    assert list(predictor.class_names) == ["Car", "Pedestrian", "Cyclist"]


def test_several_that_fit_are_listed(tmp_path):
    path = publish("nuscenes_models/cbgs_voxel01_res3d_centerpoint.yaml", tmp_path / "a.pth")
    with pytest.raises(CheckpointError, match=r"(?s)fit 2 shipped.*voxel0075_res3d.*0.075.*voxel01_res3d.*--cfg"):
        Predictor.from_checkpoint(path, "cpu")


def test_one_tensor_of_another_shape_is_no_fit(tmp_path):
    path = publish("kitti_models/second.yaml", tmp_path / "a.pth", [("MODEL.DENSE_HEAD.NUM_DIR_BINS", "4")])
    with pytest.raises(CheckpointError, match="fit none"):
        Predictor.from_checkpoint(path, "cpu")


def test_the_commands_need_no_cfg(scenes, tmp_path):
    path = publish("simulated/centerpoint_small.yaml", tmp_path / "a.pth")
    flags = "--ckpt", path, "--device", "cpu"
    result = pcdet("test", *flags, "--output_dir", tmp_path, "--set", "DATA_CONFIG.DATA_PATH", scenes)
    assert (result.status, "centerpoint_small.yaml" in result.output) == (0, True), result.output
    assert json.loads(next(tmp_path.rglob("metrics.json")).read_text())["frames/total"] == 4

    np.ones((50, 4), np.float32).tofile(tmp_path / "scan.bin")
    result = pcdet("predict", tmp_path / "scan.bin", *flags, "--out", tmp_path / "out")
    assert (result.status, "centerpoint_small.yaml" in result.output) == (0, True), result.output
