import copy

import pytest
import torch

from harness.runs import ROOT, same_tensors
from harness.shrunk import KINDS, SHIPPED, name_of, shrunk
from pcdet.config import load_config
from pcdet.config.settings import parse_settings
from pcdet.errors import ConfigError
from pcdet.experiment import Experiment
from pcdet.io.checkpoints import write_checkpoint
from pcdet.models import load_weights
from pcdet.models.batch_parts import select_frames
from pcdet.models.roi_heads.proposals import Rois
from pcdet.training import GuardedStep, GuardSettings
from pcdet.training.settings import OptimizationSettings

pytestmark = pytest.mark.filterwarnings("error::pcdet.config.settings.UnknownKeyWarning")
every_model = pytest.mark.parametrize("path", KINDS, ids=name_of)
TWO_STAGE = [path for path in KINDS if "ROI_HEAD" in load_config(path).MODEL]


def propose_near_the_labels(model, batch, shift=0.05):
    labels = batch["gt_boxes"]
    model.roi_head.propose = lambda _: Rois(labels[..., :7] + shift * (labels[..., 7:] > 0), labels[..., 7].long())


def take_a_step(path):
    model, make_batch = shrunk(path)
    batch = make_batch((300, 10), (200, 2))
    keys = set(batch)
    if model.settings.roi_head:
        propose_near_the_labels(model, batch)
    model(batch)[0]["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    learning = [own for name, own in model.named_parameters() if own.ndim > 1 and ".conv_box.conv_" not in name]
    assert all(parameter.grad.any() for parameter in learning)  # such a branch may serve only anchors without a match
    assert set(batch) == keys
    return model


@pytest.mark.parametrize("path", SHIPPED, ids=name_of)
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
    norms = [module for module in model.modules() if hasattr(module, "running_mean")]
    if hasattr(model.dense_head, "queries"):  # otherwise its peaks and matches are near ties, which rounding decides
        batch |= {key: batch[key].double() for key in ("voxels", "gt_boxes")}
        for norm in norms:
            norm.momentum = 1
        model.double()(batch)
    for norm in norms:
        norm.eval()
    if model.settings.roi_head:  # a second stage draws its RoIs at random, and normalises over each part
        model.roi_head.prediction_weights = (0,) * len(model.roi_head.prediction_weights)
    if model.settings.point_head:
        model.point_head.losses = lambda own: {"nothing": 0 * own["point_logits"].sum()}
    for most in (None, 2):
        own = copy.deepcopy(model)
        assert (
            GuardedStep(own, torch.optim.SGD(own.parameters()), GuardSettings(frames_per_pass=most))(batch).frames == 3
        )
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in own.parameters()]))
    assert (gradients[1] - gradients[0]).norm() <= 1e-5 * gradients[0].norm()


@pytest.mark.parametrize("path", TWO_STAGE, ids=lambda path: path.stem)
def test_no_proposals_and_no_foreground(path):
    model, make_batch = shrunk(path)
    batch = make_batch((300, 3), (200, 1))
    propose_near_the_labels(model, batch, shift=50)
    far = model(batch)
    del model.roi_head.propose
    found = model.dense_head.candidates
    model.dense_head.candidates = lambda own: found(own)._replace(boxes=found(own).boxes * torch.inf)
    for total, terms, _ in (far, model(batch)):
        total["loss"].backward()
        assert terms["rcnn_loss"] > 0
        assert terms.get("rcnn_loss_reg", 0) == 0
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    with torch.no_grad():
        assert [len(frame["pred_boxes"]) for frame in model.eval()(batch)[0]] == [0, 0]


THEIRS = {
    "kitti_models": """
        second second_multihead pillarnet pointpillar pointpillar_newaugs pointpillar_pyramid_aug
        second_iou voxel_rcnn_car pv_rcnn""",
    "waymo_models": """
        second pointpillar_1x pillarnet centerpoint centerpoint_4frames centerpoint_dyn_pillar_1x centerpoint_pillar_1x
        centerpoint_without_resnet pv_rcnn""",
    "once_models": "second pointpillar centerpoint pv_rcnn",
    "argo2_models": "cbgs_voxel01_voxelnext",
    "custom_models": "second pv_rcnn",
    "nuscenes_models": """
        cbgs_second_multihead cbgs_pp_multihead cbgs_dyn_pp_centerpoint cbgs_pillar0075_res2d_centerpoint
        cbgs_voxel01_res3d_centerpoint cbgs_voxel0075_res3d_centerpoint cbgs_voxel0075_voxelnext
        cbgs_voxel0075_voxelnext_doubleflip transfusion_lidar""",
}


@pytest.mark.parametrize("name", [f"{group}/{name}" for group, names in THEIRS.items() for name in names.split()])
@pytest.mark.long
def test_openpcdets_configs_take_a_step_and_ours_have_their_weights(shared, name):
    theirs = shared / "data" / "openpcdet_cfgs" / "cfgs" / f"{name}.yaml"
    config = load_config(theirs)
    Experiment(config, theirs)
    parse_settings(OptimizationSettings, config.OPTIMIZATION, "")
    model = take_a_step(theirs)
    if (ours := ROOT / "cfgs" / f"{name}.yaml").exists():
        shrunk(ours)[0].load_state_dict(model.state_dict())


def test_a_config_of_a_model_that_is_missing_names_its_components(shared):
    with pytest.raises(ConfigError, match=r"(?s)UNetV2.*PointIntraPartOffsetHead.*PartA2FCHead"):
        shrunk(shared / "data" / "openpcdet_cfgs" / "cfgs" / "kitti_models" / "PartA2.yaml")


@every_model
def test_a_frame_has_the_same_detections_in_any_batch_and_nan_scores_are_refused(path):
    model, make_batch = shrunk(path)
    batch = make_batch((300, 2), (0, 0), (200, 1))
    del batch["gt_boxes"]
    batch |= {key: batch[key].double() for key in ("points", "voxels", "image_from_lidar") if key in batch}
    model.dense_head.mirrors = ()  # their voxels are float32
    with torch.no_grad():
        for parameter in model.dense_head.parameters():
            parameter[parameter < -2] = 1  # the biases that make all scores start low
        together, _ = model.double().eval()(batch)
        [alone], _ = model(select_frames(batch, [2]))
        assert len(alone["pred_scores"])
        torch.testing.assert_close(alone["pred_scores"], together[2]["pred_scores"])

        for parameter in model.dense_head.parameters():
            parameter.fill_(torch.nan)
        with pytest.raises(FloatingPointError, match="NaN"):
            model(batch)
