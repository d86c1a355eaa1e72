"""The centre heads' IoU branch, NMS by class and proposals, and SAFDNet's sites and targets, worked by hand."""

import math

import pytest
import torch

from harness.runs import ROOT, tiny_experiment
from harness.shrunk import shrunk
from pcdet import sparse
from pcdet.config.settings import parse_settings
from pcdet.errors import ConfigError
from pcdet.models import Layout
from pcdet.models.dense_heads.center_base import CenterPredictions
from pcdet.models.dense_heads.center_head import CenterHead
from pcdet.models.dense_heads.sparse_center_head import SparseCenterHead
from pcdet.models.dense_heads.voxelnext_head import VoxelNeXtHead
from pcdet.models.roi_heads.proposals import Rois, RoITargets, as_rois, sample
from pcdet.models.roi_heads.settings import RoISamplingSettings
from pcdet.ops import VoxelGrid

pytestmark = pytest.mark.filterwarnings("error::pcdet.config.settings.UnknownKeyWarning")
LAYOUT = Layout(("A", "B"), VoxelGrid((0, 0, -2, 32, 32, 2), (1, 1, 4)), channels=3)
WITH_IOU = {"SEPARATE_HEAD_CFG": {"HEAD_DICT": {"iou": {}}}}
RECTIFIED = {"USE_IOU_TO_RECTIFY_SCORE": True, "IOU_RECTIFIER": [0.5, 1]}


def make(kind, nms=None, post=None, **keys):
    block = {"POST_PROCESSING": {"NMS_CONFIG": {"NMS_THRESH": 0.3} | (nms or {}), **(post or {})}, **keys}
    return kind(parse_settings(kind.Settings, block, ""), LAYOUT)


def predict(*rows, heatmap="hm"):
    """Boxes of 4 x 2 x 1 m along y = 5, each from its x, its two scores and its predicted IoU."""
    x, *scores, iou = torch.tensor(rows).T
    sites = torch.stack([0 * x, x, 0 * x + 5], dim=1).long()
    code = torch.tensor([0, 0, 0, math.log(4), math.log(2), 0, 1, 0]).expand(len(rows), 8)
    outputs = dict(zip(("center", "center_z", "dim", "rot"), code.split([2, 1, 3, 2], dim=1), strict=True))
    outputs |= {heatmap: torch.stack(scores, dim=1).logit(), "iou": 2 * iou[:, None] - 1}
    return CenterPredictions(1, sites, [outputs])


def detected(head, predictions):
    [found] = head.decode(predictions)
    columns = (found["pred_boxes"][:, 0], found["pred_labels"], found["pred_scores"].double().round(decimals=3))
    return list(zip(*(column.tolist() for column in columns), strict=True))


CROWD = predict((5, 0.9, 0.01, 0.1), (6, 0.64, 0.01, 1), (7, 0.01, 0.5, 0.7), (20, 0.2, 0.01, 0), (28, 0.05, 0.01, 1))


def test_the_heatmap_passes_the_threshold_and_the_rectified_score_ranks():
    assert detected(make(CenterHead, **WITH_IOU), CROWD) == [(5, 1, 0.9), (20, 1, 0.2)]
    assert detected(make(CenterHead, post=RECTIFIED, **WITH_IOU), CROWD) == [(6, 1, 0.8), (20, 1, 0)]


def test_nms_by_class():
    nms = {"NMS_TYPE": "class_specific_nms", "NMS_THRESH": [0.7, 0.1], "NMS_POST_MAXSIZE": 1}
    expected = [(6, 1, 0.8), (5, 1, 0.3), (20, 1, 0), (7, 2, 0.7)]
    assert detected(make(CenterHead, nms, RECTIFIED, **WITH_IOU), CROWD) == expected
    choosy = make(CenterHead, nms | {"SCORE_THRESH": [0.1, 0.75]}, RECTIFIED, **WITH_IOU)
    assert detected(choosy, CROWD) == expected[:2]

    nms = {"NMS_THRESH": [0.7, 0.1], "NMS_POST_MAXSIZE": [1, 5]}  # which VoxelNeXt does apply
    assert detected(make(VoxelNeXtHead, nms, IOU_BRANCH=True, RECTIFIER=[0.5, 1], **WITH_IOU), CROWD) == expected[::3]


def test_the_iou_losses():
    head = make(
        VoxelNeXtHead, IOU_BRANCH=True, RECTIFIER=0.5, LOSS_CONFIG={"LOSS_WEIGHTS": {"iou_weight": 3}}, **WITH_IOU
    )
    turned = torch.tensor([[[6, 5, 0, 4, 2, 1, math.pi / 2, 1]]])
    terms = head.losses(predict((5, 0.5, 0.5, 0.5)), {"gt_boxes": turned})
    assert terms["iou_loss_head_0"].item() == pytest.approx(1 / 3, rel=1e-5)  # they share 4 of 12 cubic metres
    distance_iou = 6 / 10 - 1 / (5**2 + 2**2 + 1)  # as if neither were turned
    assert terms["iou_reg_loss_head_0"].item() == pytest.approx(3 * (1 - distance_iou))


def test_the_rois_are_the_heads_detections_and_padding_is_not_sampled():
    rois = as_rois(make(CenterHead, post=RECTIFIED, **WITH_IOU).proposals(CROWD))
    assert (rois.boxes[..., 0].tolist(), rois.labels.tolist()) == ([[6, 20]], [[1, 1]])

    padded = Rois(torch.zeros(2, 9, 7), torch.tensor([[2, 1, *[0] * 7], [0] * 9]))
    drawn = sample(RoITargets(padded, torch.zeros(2, 9), padded.boxes), RoISamplingSettings())
    assert [set(labels) for labels in drawn.rois.labels.tolist()] == [{1, 2}, {0}]


def test_only_a_first_stage_without_its_own_nms_needs_the_second_stages():
    with pytest.raises(ConfigError, match=r"ROI_HEAD.NMS_CONFIG is missing"):
        tiny_experiment(
            "", ROOT / "cfgs/kitti_models/voxel_rcnn_car.yaml", MODEL__ROI_HEAD__NMS_CONFIG="null"
        ).build_model()


def test_safdnets_gaussian_is_one_at_the_nearest_sites_and_ends_near_its_radius():
    head = make(SparseCenterHead)
    gt_boxes = torch.tensor([[[10.9, 5.2, 0, 1, 1, 1, 0, 2], [25, 5, 0, 1, 1, 1, 0, 1]]])
    predictions = predict(*[(x, 0.5, 0.5, 0) for x in (8, 9, 11, 13)], heatmap="heatmap")
    heatmap, rows = head.targets(head.centers(gt_boxes)[0], predictions.sites)
    assert rows.tolist() == [[1, 3]]
    assert heatmap.T.tolist() == [[0] * 4, pytest.approx([math.exp(-3 / (2 * (5 / 6) ** 2)), 1, 1, 0])]

    total = math.log(2) / 4 * (4 + (1 - heatmap[0, 1].item()) ** 4 + 3)
    assert head.losses(predictions, {"gt_boxes": gt_boxes})["hm_loss_head_0"].item() == pytest.approx(total / 2)


@pytest.mark.parametrize(("kind", "sites"), [("spconv", 9), ("subm", 1)])
def test_safdnets_head_may_add_the_cells_around_its_sites(kind, sites):
    x = sparse.SparseConvTensor(torch.ones(1, 3), torch.tensor([[0, 4, 7]]).int(), (32, 32), 1)
    assert len(make(SparseCenterHead, HEAD_CONV_TYPE=kind)({"encoded_spconv_tensor": x}).sites) == sites


def test_features_diffuse_as_far_as_their_group_says():
    backbone = shrunk(ROOT / "cfgs/waymo_models/safdnet.yaml")[0].backbone_3d  # 7 cells for vehicles, otherwise 3
    indices = torch.tensor([[0, 0, 1], [0, 8, 8], [1, 11, 5]]).int()
    x = sparse.SparseConvTensor(torch.tensor([[1.0], [2], [3]]), indices, (12, 20), 2)
    spread = backbone._diffuse(x, torch.tensor([[True, True], [False, True], [False, False]]))
    expected = torch.zeros(2, 12, 20, dtype=torch.bool)
    expected[0, :4, :5] = expected[0, 7:10, 7:10] = expected[1, 10:, 4:7] = True
    assert spread.indices.tolist() == expected.nonzero().tolist()
    assert torch.equal(spread.dense(), x.dense())


@pytest.mark.parametrize(
    ("kind", "nms", "keys", "message"),
    [
        (CenterHead, {"NMS_THRESH": [0.5, 0.5]}, {}, "runs across the classes"),
        (CenterHead, {"NMS_THRESH": [0.5], "NMS_TYPE": "class_specific_nms"}, {}, "1 values, but CLASS_NAMES has 2"),
        (
            CenterHead,
            {"NMS_THRESH": [0.5, 2]},
            {},
            r"NMS_THRESH.1: input should be less than or equal to 1, but is 2\n",
        ),
        (CenterHead, {}, {"INPUT_FEATURES": 4}, "must be the backbone's 3"),
        (VoxelNeXtHead, {}, {"IOU_BRANCH": True}, "needs an entry `iou`"),
        (VoxelNeXtHead, {}, {"IOU_BRANCH": True, **WITH_IOU}, "has no exponents"),
        (SparseCenterHead, {}, {"NUM_HM_CONV": 3}, "their sites would differ"),
    ],
)
def test_mistakes(kind, nms, keys, message):
    with pytest.raises(ConfigError, match=message):
        make(kind, nms, **keys)
