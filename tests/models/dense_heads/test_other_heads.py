"""The multi-head anchors, VoxelNeXt and TransFusion, against plain loops and symmetries."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.geometry import random_boxes
from harness.runs import ROOT
from harness.shrunk import shrunk
from pcdet import sparse
from pcdet.config.settings import parse_settings
from pcdet.errors import ConfigError
from pcdet.models import Layout
from pcdet.models.dense_heads.anchor_multi_head import AnchorHeadMulti
from pcdet.models.dense_heads.center_head import CenterPredictions
from pcdet.models.dense_heads.transfusion_head import QueryPredictions, TransFusionHead
from pcdet.models.dense_heads.voxelnext_head import VoxelNeXtHead
from pcdet.models.postprocess.selection import PostProcessing, select_detections
from pcdet.models.postprocess.tta import mirrored
from pcdet.models.targets.box_coder import decode_boxes, encode_boxes
from pcdet.models.targets.hungarian import assign
from pcdet.ops import VoxelGrid

generators = st.integers(0, 2**31).map(np.random.default_rng)
LAYOUT = Layout(("A", "B"), VoxelGrid((-4, -3, -2, 4, 3, 2), (1, 1, 4)), channels=4)
NMS = {"POST_PROCESSING": {"NMS_CONFIG": {"NMS_THRESH": 0.5}}}
ANCHOR = {
    "anchor_sizes": [[2, 1, 1]],
    "anchor_bottom_heights": [0],
    "matched_threshold": 0.5,
    "unmatched_threshold": 0.3,
}


def build(kind, **keys):
    return kind(parse_settings(kind.Settings, keys, ""), LAYOUT)


def multi_head(order):
    anchors = [{"class_name": name, **ANCHOR} for name in "BA"]
    return build(
        AnchorHeadMulti, ANCHOR_GENERATOR_CONFIG=anchors, RPN_HEAD_CFGS=[{"HEAD_CLS_NAME": [n]} for n in order]
    )


def test_an_anchor_scores_only_its_own_heads_classes():
    head = multi_head("BA")
    candidates = head.decode(head({"spatial_features_2d": torch.zeros(1, 4, 6, 8)}))
    assert candidates.logits.isfinite()[0, :4].tolist() == [[False, True]] * 2 + [[True, False]] * 2
    block = {"SCORE_THRESH": 0, "NMS_CONFIG": {"NMS_THRESH": 1, "MULTI_CLASSES_NMS": True}}
    assert len(select_detections(candidates, parse_settings(PostProcessing, block, ""))[0]["pred_labels"]) == 6 * 8 * 4
    with pytest.raises(ConfigError, match="in this order: B, A"):
        multi_head("AB")


@given(generators)
def test_sine_and_cosine_codes_keep_heading_and_velocity(rng):
    boxes = torch.tensor(np.hstack([random_boxes(rng, 5), rng.random((5, 2))]))
    anchors = torch.tensor(random_boxes(rng, 5))
    boxes[:, 6] = boxes[:, 6].sin().atan2(boxes[:, 6].cos())
    torch.testing.assert_close(decode_boxes(encode_boxes(boxes, anchors, True), anchors, True), boxes)


@given(generators)
def test_sparse_targets_equal_a_plain_loop(rng):
    head, sites = build(VoxelNeXtHead, **NMS), np.unique(rng.integers(0, [2, 8, 6], (9, 3)), axis=0)
    gt_boxes = torch.tensor(np.column_stack([random_boxes(rng, 9), rng.integers(0, 3, 9)]).reshape(3, 3, 8))
    centers, _ = head.centers(gt_boxes)
    heat, rows = head.targets(centers, torch.from_numpy(sites))
    expected = np.zeros((len(sites), 2))
    for frame, box in centers.used.nonzero().tolist():
        own, place = np.flatnonzero(sites[:, 0] == frame), centers.positions[frame, box].numpy()
        nearest = min(own, key=lambda row: math.dist(sites[row, 1:], place), default=len(sites))
        assert rows[frame, box] == nearest
        for row, centre in itertools.product(own, (place, sites[nearest % len(sites), 1:])):
            value = math.exp(-(math.dist(sites[row, 1:], centre) ** 2) / (2 * centers.variances[frame, box]))
            expected[row, centers.classes[frame, box]] = max(expected[row, centers.classes[frame, box]], value)
    np.testing.assert_allclose(heat, expected, atol=1e-9)


def test_mirror_images_of_one_box_merge_into_it():
    head = build(
        VoxelNeXtHead,
        DOUBLE_FLIP=True,
        SEPARATE_HEAD_CFG={"HEAD_ORDER": ["center", "center_z", "dim", "rot", "vel"]},
        **NMS,
    )
    copies = []
    for (sx, sy), score, length in zip(((1, 1), *head.mirrors), (0.2, 0.4, 0.6, 0.8), (1, 2, 3, 6), strict=True):
        code = [0.25 * sx, 0.5 * sy, 1, math.log(length), 0, 0, 0.6 * sx, 0.8 * sy, 2 * sx, -3 * sy]
        copies.append(
            CenterPredictions(
                1,
                torch.tensor([[0, 4 + 2 * sx, 3 - sy]]),
                [torch.tensor([[score, 0.01]]).logit()],
                [torch.tensor([code])],
            )
        )
    [found] = head.decode(head.merge_mirrored(copies[0], copies[1:]))
    assert found["pred_boxes"].tolist() == [
        pytest.approx([2.25, -0.5, 1, 3, 1, 1, math.atan2(0.8, 0.6), 2, -3], abs=1e-5)
    ]
    assert found["pred_scores"].tolist() == pytest.approx([0.5])


def test_with_double_flip_a_mirrored_scan_gives_mirrored_boxes():
    model, make_batch = shrunk(ROOT / "cfgs" / "nuscenes_models" / "cbgs_voxel0075_voxelnext_doubleflip.yaml")
    batch = make_batch((300, 1))
    with torch.no_grad():
        plain, image = (model.eval()(mirrored(batch, signs, model.layout))[0][0] for signs in ((1, 1), (1, -1)))
    best, signs = plain["pred_scores"].argmax(), torch.tensor([1, -1, 1, 1, 1, 1, -1, 1, -1])
    assert (image["pred_boxes"] - plain["pred_boxes"][best] * signs).abs().amax(1).min() < 1e-4


@given(generators, st.integers(1, 4))
def test_the_assignment_is_the_cheapest(rng, queries):
    costs, used = torch.tensor(rng.random((1, queries, 4))), torch.tensor(rng.random((1, 4)) < 0.7)
    [chosen], labels = assign(costs, used).tolist(), used[0].nonzero()[:, 0].tolist()

    def total(rows):
        return sum(costs[0, query, row] for query, row in enumerate(rows) if row >= 0)

    options = itertools.permutations(labels + [-1] * (queries - len(labels)), queries)
    assert total(chosen) == pytest.approx(min(map(total, options)))


def test_queries_that_give_the_labels_have_no_box_loss_and_decode_to_them():
    head = build(TransFusionHead, NUM_PROPOSALS=3, HIDDEN_CHANNEL=8)
    gt_boxes = torch.tensor([[[1.3, -2.1, 0.2, 3, 1, 1.5, 2.5, 2], [-3.2, 1.4, -1, 1, 1, 2, -0.4, 1]]])
    origins, logits = torch.full((1, 3, 2), 2.5), torch.tensor([[[0.0, -30], [-30, -30], [-30, 0]]])
    codes = head.centers(gt_boxes).codes(2.5)[:, [1, 1, 0]]
    predictions = QueryPredictions(
        torch.zeros(1, 2, 6, 8), torch.tensor([[0, 0, 1]]), torch.tensor([[0.8, 0, 0.4]]), origins, logits, codes
    )
    terms = head.losses(predictions, {"gt_boxes": gt_boxes})
    assert [terms["loss_bbox"], terms["loss_cls"]] == pytest.approx([0, 0.25 * 0.25 * math.log(2)], abs=1e-6)
    [found] = head.decode(predictions)
    torch.testing.assert_close(found["pred_boxes"], gt_boxes[0, [1, 0], :7])
    assert (found["pred_labels"].tolist(), found["pred_scores"].tolist()) == ([1, 2], pytest.approx([0.4, 0.2]))


@given(generators, st.sampled_from(["add", "concatenate"]), st.integers(0, 9))
def test_a_union_equals_the_dense_one(rng, how, rows):
    features = [torch.tensor(rng.random((count, 2)) + 1, requires_grad=True) for count in (rows, 7)]
    parts = [
        sparse.SparseConvTensor(own, torch.tensor(rng.integers(0, 2, (len(own), 4))), (2, 3, 2), 2) for own in features
    ]
    joined, dense = sparse.union(*parts, how=how), [own.dense() for own in parts]
    expected = dense[0] + dense[1] if how == "add" else torch.cat(dense, dim=1)
    assert joined.indices.tolist() == expected.sum(1).nonzero().tolist()
    for ours, theirs in zip(
        *((out, *torch.autograd.grad((out**2).sum(), features)) for out in (joined.dense(), expected)), strict=True
    ):
        torch.testing.assert_close(ours, theirs)
