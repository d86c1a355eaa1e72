"""The layout that a GPU gets, on the CPU: the same numbers, and checkpoints that cross between the two."""

import copy
from unittest import mock

import pytest
import torch

from harness.runs import ROOT, tiny_batch, tiny_experiment
from harness.shrunk import shrunk
from pcdet.config.settings import parse_settings
from pcdet.io.checkpoints import on_cpu
from pcdet.models.memory_format import place_model
from pcdet.models.vfe.mean import MeanVFE
from pcdet.models.weights import load_optimizer_state
from pcdet.training import GuardedStep
from pcdet.training.optimizers import build_optimizer
from pcdet.training.settings import OptimizationSettings


def as_on_a_gpu(model):
    model = copy.deepcopy(model)
    with mock.patch.object(type(model), "to"):
        return place_model(model, torch.device("cuda"))


def has_channels_last(tensor):
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


@pytest.mark.parametrize("name", ["second", "pointpillar"])
def test_the_map_has_the_same_values(name):
    model, make_batch = shrunk(ROOT / "cfgs" / "kitti_models" / f"{name}.yaml")
    batch = make_batch((300, 2), (200, 1))
    usual, _ = model.first_stage(batch)
    placed, _ = as_on_a_gpu(model).first_stage(batch)
    assert has_channels_last(placed["spatial_features"])
    assert torch.equal(placed["spatial_features"], usual["spatial_features"])


def test_a_model_with_a_users_layer_keeps_the_usual_layout(scenes):
    model = tiny_experiment(scenes).build_model()
    assert any(parameter.ndim == 4 and has_channels_last(parameter) for parameter in as_on_a_gpu(model).parameters())
    model.vfe = type("Encoder", (MeanVFE,), {"__module__": "plugin"})(model.vfe.settings, model.layout)
    assert all(parameter.is_contiguous() for parameter in as_on_a_gpu(model).parameters())


def test_training_resumes_in_the_other_layout(scenes, tmp_path):
    experiment = tiny_experiment(scenes)
    settings = parse_settings(OptimizationSettings, experiment.config["OPTIMIZATION"], "")
    batch = tiny_batch(scenes)
    model = experiment.build_model()
    optimizer = build_optimizer(model, settings)
    GuardedStep(model, optimizer)(batch)

    resumed = as_on_a_gpu(model)
    resumed_optimizer = build_optimizer(resumed, settings)
    resumed_step = GuardedStep(resumed, resumed_optimizer)
    checkpoint = {"optimizer_state": copy.deepcopy(optimizer.state_dict())}
    load_optimizer_state(resumed, resumed_optimizer, checkpoint, tmp_path)
    GuardedStep(model, optimizer)(batch)
    resumed_step(batch)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)
    assert all(tensor.is_contiguous() for tensor in on_cpu(resumed.state_dict()).values())
