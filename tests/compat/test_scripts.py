"""What is written against OpenPCDet's Python names."""

import copy
import json
import logging
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from easydict import EasyDict

from harness.runs import SUPPORT, TINY, pcdet, tiny_batch, tiny_experiment
from pcdet import datasets
from pcdet.config import cfg_from_list, cfg_from_yaml_file, load_plugin, log_config_to_file
from pcdet.datasets import DatasetTemplate, build_dataloader
from pcdet.datasets.kitti.kitti_dataset import KittiDataset
from pcdet.errors import ConfigError
from pcdet.inference import Predictor
from pcdet.models import build_network, load_data_to_gpu, model_fn_decorator
from pcdet.utils import common_utils

PLUGIN = SUPPORT / "openpcdet_style.py"
USERS_DATA = "DATA_CONFIG: {DATASET: Cubes, DATA_PATH: ., FRAMES: 4, DATA_AUGMENTOR: {DISABLE_AUG_LIST: [gt_sampling]}}"
FLAT = "BACKBONE_3D: null, BACKBONE_2D: {UPSAMPLE_STRIDES: [1, 2]}, "
PILLARS = "DATA_CONFIG: {DATA_PROCESSOR: [{NAME: transform_points_to_voxels, VOXEL_SIZE: [1, 1, 4], MAX_POINTS_PER_VOXEL: 2, MAX_NUMBER_OF_VOXELS: {train: 900, test: 900}}]}"  # noqa: E501


def test_an_inference_script_gives_the_predictors_boxes(scenes, clean_run, tmp_path):
    scan = scenes / "training" / "velodyne" / "000009.bin"
    weights = clean_run.output / "ckpt" / "best.pth"

    class OneScan(DatasetTemplate):
        def __getitem__(self, index):
            points = np.fromfile(scan, np.float32).reshape(-1, 4)
            return self.prepare_data(data_dict={"points": points, "frame_id": index})

    cfg = cfg_from_yaml_file(TINY, EasyDict())
    logger = common_utils.create_logger(tmp_path / "log.txt")
    dataset = OneScan(
        dataset_cfg=cfg.DATA_CONFIG,
        class_names=cfg.CLASS_NAMES,
        training=False,
        root_path=tmp_path / "none",
        logger=logger,
    )
    model = build_network(model_cfg=cfg.MODEL, num_class=len(cfg.CLASS_NAMES), dataset=dataset)
    model.load_params_from_file(filename=weights, logger=logger, to_cpu=True)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        batch = dataset.collate_batch([dataset[0]])
        load_data_to_gpu(batch)
        [found], _ = model.cuda().eval().forward(batch)
    expected = Predictor.from_checkpoint(weights)(scan)
    np.testing.assert_allclose(found["pred_boxes"].cpu()[:, :6], expected.boxes[:, :6], atol=1e-5)
    [record] = dataset.generate_prediction_dicts(batch, [found], cfg.CLASS_NAMES)
    assert record["name"].tolist() == ["Car"] * 10
    assert "Loaded" in (tmp_path / "log.txt").read_text()
    common_utils.create_logger()  # closes the file


def test_a_training_script_takes_steps_and_resumes(scenes, clean_run):
    cfg = cfg_from_yaml_file(TINY, EasyDict())
    cfg_from_list(["DATA_CONFIG.DATA_PATH", scenes, "OPTIMIZATION.LR", "0.5"], cfg)
    dataset, loader, sampler = build_dataloader(cfg.DATA_CONFIG, cfg.CLASS_NAMES, 3, dist=False, workers=0, seed=1)
    model = build_network(cfg.MODEL, 1, dataset)
    assert model.load_params_with_optimizer(clean_run.output / "ckpt" / "checkpoint_epoch_2.pth") == (8, 2)
    for batch in loader:
        loss, terms, _ = model_fn_decorator()(model, batch)
        loss.backward()
    assert len(dataset) == 8
    assert sampler is None
    assert cfg.OPTIMIZATION.LR == 0.5
    assert int(model.global_step) == 8 + 3
    assert terms["rpn_loss"] == loss.item()
    assert batch["gt_boxes"].shape[2] == 8
    assert dataset.grid_size.tolist() == [64, 64, 25]


def test_a_subclass_of_kitti_dataset_is_told_what_to_subclass(scenes, monkeypatch):
    class MyKitti(KittiDataset):
        pass

    monkeypatch.setitem(datasets.__all__, "MyKitti", MyKitti)
    experiment = tiny_experiment(scenes, DATA_CONFIG__DATASET="MyKitti")
    with pytest.raises(ConfigError, match="KittiSource"):
        len(experiment.source(True))


def test_a_second_config_inherits_nothing_and_can_be_logged(caplog):
    cfg = cfg_from_yaml_file("cfgs/kitti_models/second.yaml", EasyDict(TAG="mine"))
    cfg_from_yaml_file("cfgs/kitti_models/centerpoint.yaml", cfg)
    with caplog.at_level(logging.INFO):
        log_config_to_file(cfg, logger=logging.getLogger("mine"))
    assert "cfg.MODEL.DENSE_HEAD.NAME: CenterHead" in caplog.text
    assert "ANCHOR" not in caplog.text
    assert cfg.TAG == "mine"


def test_a_stand_in_data_set_and_weights_that_do_not_all_fit(clean_run):
    cfg = cfg_from_yaml_file(TINY, EasyDict())
    grid = {"point_cloud_range": np.float32([0, -16, -3, 32, 16, 1]), "voxel_size": np.float32([0.5, 0.5, 0.16])}
    dataset = SimpleNamespace(class_names=["Car"], point_feature_encoder=SimpleNamespace(num_point_features=5), **grid)
    with pytest.warns(UserWarning, match="1 of another shape: backbone_3d.conv_input"):
        build_network(cfg.MODEL, 1, dataset).load_params_from_file(clean_run.output / "ckpt" / "best.pth")


@pytest.mark.parametrize(
    ("data", "model"),
    [
        ("", "VFE: {NAME: FirstPoint, WIDTH: 6}, BACKBONE_3D: {NAME: OneStride}, BACKBONE_2D: {NAME: Halving}"),
        (
            PILLARS,
            "VFE: {NAME: FirstPoint, WIDTH: 6, KEY: pillar_features}, "
            + FLAT
            + "MAP_TO_BEV: {NAME: PointPillarScatter}",
        ),
        (PILLARS, "VFE: {NAME: DynPillarVFE, NUM_FILTERS: [4]}, " + FLAT + "MAP_TO_BEV: {NAME: Summed}"),
        (USERS_DATA, "DENSE_HEAD: {NAME: OneBox}"),
    ],
    ids=["backbones", "pillar encoder", "scatter", "head and data set"],
)
def test_a_users_modules_train_and_validate(scenes, tmp_path, data, model):
    config = tmp_path / "plugged.yaml"
    config.write_text(f"_BASE_CONFIG_: {TINY}\n{data}\nMODEL: {{{model}}}")
    flags = "--cfg", config, "--plugin", PLUGIN, "--output_dir", tmp_path, "--set", "DATA_CONFIG.DATA_PATH", scenes
    result = pcdet("train", "--no_supervisor", "--device", "cpu", "--epochs", 1, *flags)
    assert result.status == 0, result.output
    assert not (tmp_path / "incidents.jsonl").exists(), result.output
    assert json.loads((tmp_path / "metrics.json").read_text())["frames/total"] == 4


def test_a_users_head_keeps_nothing_and_changes_nothing(scenes):
    load_plugin(PLUGIN)
    model = tiny_experiment(scenes, MODEL__DENSE_HEAD="{NAME: OneBox}").build_model()
    batch = tiny_batch(scenes, 2)
    before = copy.deepcopy(batch)
    result, terms, _ = model(batch)
    assert terms["own_term"] == result["loss"].item()
    assert model.dense_head.forward_ret_dict == {}
    assert torch.equal(batch["gt_boxes"], before["gt_boxes"])
    assert "dense_head.linear.weight" in model.state_dict()
