import re

import pytest
import torch

from harness.runs import same_tensors, tiny_batch, tiny_experiment
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.errors import CheckpointError, ConfigError
from pcdet.models import load_weights
from pcdet.models.batch_parts import frame_sizes, select_frames
from pcdet.sparse import SparseConvolution

VOXEL_SIZE = "DATA_CONFIG__DATA_PROCESSOR__2__VOXEL_SIZE"


@pytest.mark.parametrize(
    "overrides",
    [
        {"DATA_CONFIG__POINT_CLOUD_RANGE": "0,-16,-3,35,16,1"},
        {"DATA_CONFIG__POINT_CLOUD_RANGE": "0,-17.3,-3,32,17.3,1"},
        {VOXEL_SIZE: "0.3,0.3,0.3"},
        {VOXEL_SIZE: "0.5,0.5,0.16", "MODEL__MAP_TO_BEV__NUM_BEV_FEATURES": "16"},
    ],
)
def test_each_suggestion_for_an_unfit_grid_works(overrides, scenes):
    with pytest.raises(ConfigError, match="but the network needs") as caught:
        tiny_experiment(scenes, **overrides).build_model()
    for name, key in (("POINT_CLOUD_RANGE", "DATA_CONFIG__POINT_CLOUD_RANGE"), ("VOXEL_SIZE", VOXEL_SIZE)):
        experiment = tiny_experiment(scenes, **overrides | {key: re.search(rf"{name}: (\[.*\])", caught.value.fix)[1]})
        assert experiment.build_model()(experiment.samples(True).load(Request(0, [0])).batch)[0]["loss"].isfinite()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("MODEL__VFE__NAME", "MeanVEF", "did you mean MeanVFE"),
        ("MODEL__ROI_HEAD__NAME", "MPPNetHead", "no ROI_HEAD component is named MPPNetHead"),
        ("MODEL__BACKBONE_2D__UPSAMPLE_STRIDES", "2,2", r"UPSAMPLE_STRIDES: \[2, 4\]"),
        ("MODEL__DENSE_HEAD__ANCHOR_GENERATOR_CONFIG__Car__feature_map_stride", "8", "set it to 4"),
        ("MODEL__DENSE_HEAD__TARGET_ASSIGNER_CONFIG__MATCH_HEIGHT", "true", "True is not implemented"),
        ("CLASS_NAMES", "Car,Van", "give anchors for each class"),
    ],
)
def test_model_mistakes_are_explained_before_any_data_is_read(key, value, message):
    with pytest.raises(ConfigError, match=message):
        tiny_experiment("no such folder", **{key: value}).build_model()


def test_frames_are_independent_in_evaluation(scenes):
    model, batch = tiny_experiment(scenes).build_model().eval(), tiny_batch(scenes, 3, training=False)
    part = select_frames(batch, [0, 2])
    assert (part["frame_id"], frame_sizes(part)) == (batch["frame_id"][::2], frame_sizes(batch)[::2])
    for norm in (module for module in model.modules() if hasattr(module, "running_var")):
        norm.running_var.fill_(0.05)  # untrained features would fade to equal scores
    with torch.no_grad():
        torch.testing.assert_close(model(part)[0], model(batch)[0][::2], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("output_axis", [0, -1, -2], ids=["spconv 2", "spconv 1", "early spconv 2"])
def test_each_sparse_weight_layout_loads(output_axis, tmp_path):
    source, target = (tiny_experiment("").build_model() for _ in range(2))
    layers = {f"{name}.weight" for name, layer in source.named_modules() if isinstance(layer, SparseConvolution)}
    state = {
        key: value.movedim(0, output_axis) if key in layers else value for key, value in source.state_dict().items()
    }
    torch.save({"model_state": state}, tmp_path / "model.pth")
    load_weights(target, tmp_path / "model.pth")
    assert same_tensors(target.state_dict(), source.state_dict())


def test_missing_weights_are_refused_unless_partial(tmp_path):
    source, target = (tiny_experiment("").build_model() for _ in range(2))
    state = {key: value for key, value in source.state_dict().items() if "conv_cls" not in key}
    torch.save({"model_state": state}, tmp_path / "model.pth")
    with pytest.raises(CheckpointError, match=r"2 missing from the file: dense_head\.conv_cls"):
        load_weights(target, tmp_path / "model.pth")
    load_weights(target, tmp_path / "model.pth", partial=True)
    assert torch.equal(target.dense_head.conv_box.weight, source.dense_head.conv_box.weight)
