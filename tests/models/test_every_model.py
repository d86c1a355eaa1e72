import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.runs import ROOT, same_tensors
from harness.shrunk import KINDS, SHIPPED, name_of, shrunk
from pcdet.config import load_config
from pcdet.config.settings import parse_settings
from pcdet.errors import ConfigError
from pcdet.experiment import Experiment
from pcdet.io.checkpoints import write_checkpoint
from pcdet.models import PointHead, load_weights
from pcdet.models.batch_parts import select_frames
from pcdet.models.roi_heads.proposals import Rois
from pcdet.training import GuardedStep, GuardSettings
from pcdet.training.guard.recompute import recomputing
from pcdet.training.optimizers import build_optimizer
from pcdet.training.settings import OptimizationSettings

pytestmark = pytest.mark.filterwarnings("error::pcdet.config.settings.UnknownKeyWarning")
every_model = pytest.mark.parametrize("path", KINDS, ids=name_of)
FUSION = [path for path in KINDS if "FUSER" in load_config(path).MODEL]
TWO_STAGE = [path for path in KINDS if "ROI_HEAD" in load_config(path).MODEL]


def propose_near_the_labels(model, batch, shift=0.05):
    labels = batch["gt_boxes"]
    model.roi_head.propose = lambda _: Rois(labels[..., :7] + shift * (labels[..., 7:] > 0), labels[..., 7].long())


def learning(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def in_float64(batch):
    return batch | {key: own.double() for key, own in batch.items() if getattr(own, "dtype", None) == torch.float32}


def first_stage(model):
    return model.dense_head or model.point_head


def take_a_step(path):
    model, make_batch = shrunk(path)
    batch = make_batch((300, max(10, len(model.layout.class_names))), (200, 2))
    keys = set(batch)
    if model.settings.roi_head:
        propose_near_the_labels(model, batch)
    model(batch)[0]["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in learning(model).values())
    idle = [".conv_box.conv_"]  # such a branch may serve only anchors without a match
    if len(model.layout.class_names) == 1:
        idle.append(".refiner.kind.")  # a softmax over one class
    weights = [own for name, own in learning(model).items() if own.ndim > 1 and not any(part in name for part in idle)]
    assert all(parameter.grad.any() for parameter in weights)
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
    assert all(parameter.grad.isfinite().all() for parameter in learning(model).values())
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@pytest.mark.parametrize("path", FUSION, ids=name_of)
def test_no_2d_detection_a_missing_image_and_no_camera(path):
    model, make_batch = shrunk(path)
    for lacking in ("detections", "an image", "cameras"):
        for frames in ([(100, 1, lacking)], [(100, 1, lacking), (100, 1)]):
            batch = make_batch(*frames)
            assert GuardedStep(model.train(), torch.optim.SGD(model.parameters(), 1e-6))(batch).frames == len(frames)
            with torch.no_grad():
                assert len(model.eval()(batch)[0]) == len(frames)


class ProductsInFloat32(TorchDispatchMode):
    """bfloat16 products as hardware has them, summed in float32 and rounded. Most CPUs take minutes to emulate that."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_product = function.overloadpacket.__name__ in ("convolution", "mm", "addmm", "bmm")
        if not is_product or any(value.dtype != torch.bfloat16 for value in args if torch.is_tensor(value)):
            return function(*args, **(kwargs or {}))
        widened = [value.float() if torch.is_tensor(value) else value for value in args]
        return function(*widened, **(kwargs or {})).bfloat16()


@every_model
@pytest.mark.long
def test_half_precision_gives_about_the_same_loss_and_detects(path):
    model, make_batch = shrunk(path)
    batch = make_batch((300, 5), (200, 1))
    losses = []
    for enabled in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", enabled=enabled), ProductsInFloat32():
            _, terms, _ = model(batch)
        losses.append(terms.get("rpn_loss", terms.get("point_loss")))
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.2)
    with torch.autocast("cpu"), ProductsInFloat32(), torch.no_grad():
        assert [frame["pred_boxes"].dtype for frame in model.eval()(batch)[0]] == [torch.float32] * 2


@every_model
@pytest.mark.long
def test_recomputing_the_stages_changes_no_gradient(path):
    model, make_batch = shrunk(path)
    batch = make_batch((300, 5), (200, 1))
    gradients = []
    for context in (nullcontext(), recomputing(model, torch.device("cpu"))):
        torch.manual_seed(0)
        with context:
            loss = model(batch)[0]["loss"]
        gradients.append(torch.autograd.grad(loss, list(learning(model).values())))
    torch.testing.assert_close(*gradients)


def test_without_voxels_the_guards_budget_counts_points():
    model, make_batch = shrunk(ROOT / "cfgs/kitti_models/pointrcnn.yaml")
    incidents = []
    optimizer = torch.optim.SGD(model.parameters())
    step = GuardedStep(model, optimizer, GuardSettings(voxel_budget=250), on_incident=incidents.append)
    assert step(make_batch((300, 2), (300, 2), (300, 2))).frames == 3
    assert [incident.detail for incident in incidents] == ["2 micro-batches for a budget of 250 points"]


def count_before_forward(head, has_random_points):
    """The points on objects, and a sparse map's peaks, are known only after forward. So a part counts its own."""
    if isinstance(head, PointHead):
        key = "point_logits" if "point_logits" in head.gives else "foreground_logits"
        weight = 0 if has_random_points else 1e-3
        head.losses = lambda own: {"sum": getattr(own[key], "features", own[key]).sum() * weight / own["batch_size"]}
    head.counts_peaks_on_the_map = False


@every_model
def test_a_split_batch_has_the_whole_ones_gradient(path, monkeypatch):
    model, make_batch = shrunk(path)
    if hasattr(model.dense_head, "refiner"):  # a split batch would draw other boxes, and other shifts for them
        monkeypatch.setattr(torch, "rand_like", torch.ones_like)
        monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    batch, gradients = make_batch((300, 5), (100, 0), (200, 1)), []
    norms = [module for module in model.modules() if hasattr(module, "running_mean")]
    if hasattr(model.dense_head, "queries"):  # otherwise its peaks and matches are near ties, which rounding decides
        batch = in_float64(batch)
        for norm in norms:
            norm.momentum = 1
        model.double()(batch)
    if model.dense_head and model.dense_head.layout.stride == 1:  # float32 cannot sum so many cells to 1e-5
        batch = in_float64(batch)
        model.double()
    for norm in norms:
        norm.eval()
    if model.settings.roi_head:  # a second stage draws its RoIs at random, and normalises over each part
        model.roi_head.prediction_weights = (0,) * len(model.roi_head.prediction_weights)
    for head in model.children():
        count_before_forward(head, has_random_points=bool(model.settings.pfe) and "rois" in model.pfe.needs)
    for most in (None, 2):
        own = copy.deepcopy(model)
        assert (
            GuardedStep(own, torch.optim.SGD(own.parameters()), GuardSettings(frames_per_pass=most))(batch).frames == 3
        )
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in learning(own).values()]))
    assert (gradients[1] - gradients[0]).norm() <= 1e-5 * gradients[0].norm()


@pytest.mark.parametrize("path", TWO_STAGE, ids=lambda path: path.stem)
def test_no_proposals_and_no_foreground(path):
    model, make_batch = shrunk(path)
    batch = make_batch((300, 3), (200, 1))
    propose_near_the_labels(model, batch, shift=50)
    far = model(batch)
    del model.roi_head.propose
    name = "proposals" if getattr(first_stage(model), "selects_rois", False) else "candidates"
    found = getattr(first_stage(model), name)
    setattr(first_stage(model), name, lambda own: found(own)._replace(boxes=found(own).boxes * torch.inf))
    for total, terms, _ in (far, model(batch)):
        total["loss"].backward()
        assert terms["rcnn_loss"] > 0
        assert terms.get("rcnn_loss_reg", 0) == 0
    assert all(parameter.grad.isfinite().all() for parameter in learning(model).values())
    with torch.no_grad():
        assert [len(frame["pred_boxes"]) for frame in model.eval()(batch)[0]] == [0, 0]


THEIRS = {
    "argo2_models": "cbgs_voxel01_voxelnext",
    "custom_models": "second pv_rcnn",
    "hednet_models": "hednet_1f_1x_waymo",
    "kitti_models": """
        second second_multihead pillarnet pointpillar pointpillar_newaugs pointpillar_pyramid_aug second_iou
        voxel_rcnn_car pv_rcnn pv_rcnn_plusplus_reproduced_by_community PartA2 PartA2_free pointrcnn pointrcnn_iou""",
    "lyft_models": "cbgs_second_multihead cbgs_second-nores_multihead",
    "nuscenes_models": """
        cbgs_second_multihead cbgs_pp_multihead cbgs_dyn_pp_centerpoint cbgs_pillar0075_res2d_centerpoint
        cbgs_voxel01_res3d_centerpoint cbgs_voxel0075_res3d_centerpoint cbgs_voxel0075_voxelnext
        cbgs_voxel0075_voxelnext_doubleflip transfusion_lidar bevfusion""",
    "once_models": "second pointpillar centerpoint pv_rcnn pointrcnn",
    "safdnet_models": "safdnet_1f_1x_waymo",
    "waymo_models": """
        second pointpillar_1x pillarnet centerpoint centerpoint_4frames centerpoint_dyn_pillar_1x centerpoint_pillar_1x
        centerpoint_without_resnet pv_rcnn pv_rcnn_with_centerhead_rpn pv_rcnn_plusplus pv_rcnn_plusplus_resnet
        pv_rcnn_plusplus_resnet_2frames PartA2 dsvt_pillar dsvt_voxel voxel_rcnn_with_centerhead_dyn_voxel
        voxelnext2d_ioubranch voxelnext_ioubranch_large""",
}
REFUSED = {
    "kitti_models/CaDDN": "'images'.*calculate_grid_size.*downsample_depth_map.*ImageVFE.*Conv2DCollapse",
    "kitti_models/voxel_rcnn_car_focal_multimodal": "'images'.*VoxelBackBone8xFocal",
    "waymo_models/mppnet_4frames": "USE_PREDBOX.*MPPNetHead",
    "waymo_models/mppnet_16frames": "USE_PREDBOX.*MPPNetHead",
    "waymo_models/mppnet_e2e_memorybank_inference": "MPPNetHeadE2E",
}
ACCEPTED = [f"{group}/{name}" for group, names in THEIRS.items() for name in names.split()]


@pytest.mark.parametrize("name", ACCEPTED)
@pytest.mark.long
def test_openpcdets_configs_take_a_step_and_ours_have_their_weights(shared, name):
    warnings.filterwarnings("ignore", "DATA_CONFIG.EVAL_LYFT_IOU_LIST")  # Lyft's own metric is not implemented
    theirs = shared / "data" / "openpcdet_cfgs" / "cfgs" / f"{name}.yaml"
    config = load_config(theirs)
    Experiment(config, theirs)
    settings = parse_settings(OptimizationSettings, config.OPTIMIZATION, "")
    model, make_batch = shrunk(theirs, in_range_only=True)
    assert GuardedStep(model, build_optimizer(model, settings))(make_batch((300, 10))).frames == 1
    if (ours := ROOT / "cfgs" / f"{name}.yaml").exists():
        shrunk(ours, in_range_only=True)[0].load_state_dict(model.state_dict())


def test_the_others_are_refused_with_all_that_they_lack(shared):
    folder = shared / "data" / "openpcdet_cfgs" / "cfgs"
    assert {f"{path.parent.name}/{path.stem}" for path in folder.glob("*_models/*")} == {*ACCEPTED, *REFUSED}
    for name, lacking in REFUSED.items():
        with pytest.raises(ConfigError, match=f"(?s){lacking}"):
            Experiment(load_config(folder / f"{name}.yaml"), folder).build_model()


def test_a_config_is_refused_with_its_missing_steps_slots_and_components_at_once():
    changes = {"DATA_CONFIG.FOV_POINTS_ONLY": "3", "DATA_CONFIG.DATA_PROCESSOR.0.NAME": "blur"}
    changes |= {"MODEL.RADAR.NAME": "Pyramid", "MODEL.VFE.NAME": "Lift"}
    with pytest.raises(ConfigError, match=r"(?s)FOV_POINTS_ONLY.*blur.*RADAR.*Lift"):
        Experiment(load_config(ROOT / "cfgs/kitti_models/second.yaml", list(changes.items())), ROOT)


@every_model
def test_a_frame_has_the_same_detections_in_any_batch_and_nan_scores_are_refused(path):
    model, make_batch = shrunk(path)
    batch = make_batch((300, 2), (0, 0), (200, 1))
    del batch["gt_boxes"]
    batch = in_float64(batch)
    first_stage(model).mirrors = ()  # their voxels are float32
    with torch.no_grad():
        for parameter in first_stage(model).parameters():
            parameter[parameter < -2] = 1  # the biases that make all scores start low
        together, _ = model.double().eval()(batch)
        [alone], _ = model(select_frames(batch, [2]))
        assert len(alone["pred_scores"])
        torch.testing.assert_close(alone["pred_scores"], together[2]["pred_scores"])

        for parameter in first_stage(model).parameters():
            parameter.fill_(torch.nan)
        with pytest.raises(FloatingPointError, match="NaN"):
            model(batch)
