import copy

import pytest
import torch

from pcdet.io.checkpoints import write_checkpoint
from pcdet.models import load_weights
from pcdet.training import GuardedStep, GuardSettings
from tests.support.runs import same_tensors
from tests.support.shrunk import SHIPPED, shrunk

pytestmark = pytest.mark.filterwarnings("error::pcdet.config.settings.UnknownKeyWarning")
every_model = pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)


def take_a_step(path):
    model, make_batch = shrunk(path)
    batch = make_batch((300, 4), (200, 2))
    keys = set(batch)
    model(batch)[0]["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.ndim > 1)
    assert set(batch) == keys
    return model


@every_model
def test_a_step_and_a_checkpoint(path, tmp_path):
    model, fresh = take_a_step(path), shrunk(path)[0]
    write_checkpoint(tmp_path / "a.pth", {"model_state": model.state_dict()})
    load_weights(fresh, tmp_path / "a.pth")
    assert same_tensors(fresh.state_dict(), model.state_dict())


@every_model
def test_no_points_one_point_and_no_boxes(path):
    model, make_batch = shrunk(path)
    for frames in ([(0, 1)], [(1, 1)], [(50, 0)], [(50, 1), (0, 0)]):
        batch = make_batch(*frames)
        model.train()(batch)[0]["loss"].backward()
        with torch.no_grad():
            assert len(model.eval()(batch)[0]) == len(frames)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@every_model
def test_a_split_batch_has_the_whole_ones_gradient(path):
    model, make_batch = shrunk(path)
    batch, gradients = make_batch((300, 5), (100, 0), (200, 1)), []
    for module in model.modules():
        module.training = not hasattr(module, "running_mean")
    for most in (None, 2):
        own = copy.deepcopy(model)
        assert (
            GuardedStep(own, torch.optim.SGD(own.parameters()), GuardSettings(frames_per_pass=most))(batch).frames == 3
        )
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in own.parameters()]))
    assert (gradients[1] - gradients[0]).norm() <= 1e-5 * gradients[0].norm()


def test_the_residual_pillar_backbone_takes_a_step(tmp_path):
    text = "_BASE_CONFIG_: cfgs/kitti_models/pillarnet.yaml\nMODEL: {BACKBONE_3D: {NAME: PillarRes18BackBone8x}}"
    (tmp_path / "a.yaml").write_text(text)
    assert "backbone_3d.conv5.2.conv2.bias" in take_a_step(tmp_path / "a.yaml").state_dict()


@pytest.mark.parametrize(
    "name", ["second", "pointpillar", "pointpillar_newaugs", "pointpillar_pyramid_aug", "pillarnet"]
)
def test_openpcdets_kitti_configs_take_a_step(shared, name):
    take_a_step(shared / "data" / "openpcdet_cfgs" / "cfgs" / "kitti_models" / f"{name}.yaml")
