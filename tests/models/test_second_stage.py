import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.geometry import iou, random_boxes
from pcdet.models.postprocess.box_fusion import fuse
from pcdet.models.postprocess.selection import Candidates
from pcdet.models.postprocess.settings import BoxFusionSettings
from pcdet.models.roi_heads.local_frame import into_frame, out_of_frame
from pcdet.models.roi_heads.proposals import Rois, RoITargets, match, propose, sample
from pcdet.models.roi_heads.settings import ProposalNmsSettings, RoISamplingSettings
from pcdet.ops import boxes_iou_bev


def cars(*places):
    """From each one's x and heading."""
    return torch.tensor([[x, 0, 0, 4, 2, 1.5, heading] for x, heading in places])


def test_proposals_are_the_best_that_survive_and_then_padding():
    boxes = cars((0, 0), (0.1, 0), (10, 0), (math.inf, 0))
    logits = torch.tensor([[1.0, 0], [0, 2], [3, 0], [9, 0]])
    rois = propose(Candidates(boxes[None], logits[None]), ProposalNmsSettings(NMS_THRESH=0.7, NMS_POST_MAXSIZE=3))
    assert rois.labels.tolist() == [[1, 2, 0]]
    assert torch.equal(rois.boxes[0], torch.cat([boxes[[2, 1]], torch.zeros(1, 7)]))


def test_a_roi_is_matched_with_its_own_class():
    labels = torch.cat([cars((0, 0), (1, 0)), torch.tensor([[1], [2]])], dim=1)
    matched = match(Rois(cars((0, 0), (0, 0))[None], torch.tensor([[1, 2]])), labels[None], RoISamplingSettings())
    torch.testing.assert_close(matched.iou, torch.tensor([[1, 3 / 5]]))
    assert torch.equal(matched.gt_boxes[0], labels[:, :7])


@pytest.mark.parametrize(
    ("available", "drawn"),
    [
        ((30, 30, 30), (10, 8, 2)),
        ((3, 30, 30), (3, 13, 4)),
        ((30, 2, 30), (10, 2, 8)),
        ((0, 30, 0), (0, 20, 0)),
        ((4, 0, 1), (4, 0, 16)),
        ((4, 0, 0), (20, 0, 0)),
    ],
)
def test_the_shares_of_foreground_and_of_hard_and_easy_background(available, drawn):
    kinds = torch.tensor([0.8, 0.3, 0.05])
    overlap = kinds.repeat_interleave(torch.tensor(available))[None]
    boxes = torch.arange(float(sum(available)))[None, :, None].expand(-1, -1, 7)
    got = sample(RoITargets(Rois(boxes, overlap.long()), overlap, -boxes), RoISamplingSettings(ROI_PER_IMAGE=20))
    assert tuple((kinds == got.iou.T).sum(0).tolist()) == drawn
    assert torch.equal(got.gt_boxes, -got.rois.boxes)
    assert torch.equal(got.iou, overlap[0, got.rois.boxes[..., 0].long()])
    if drawn[0] <= available[0]:
        assert len(got.rois.boxes[0, : drawn[0], 0].unique()) == drawn[0]


@given(st.integers(0, 2**31).map(np.random.default_rng))
def test_a_label_in_its_rois_frame_is_the_same_box(rng):
    gt_boxes, rois = (torch.tensor(random_boxes(rng, 3))[None] for _ in range(2))
    local = into_frame(gt_boxes, rois)
    assert local[..., 6].abs().max() <= math.pi / 2
    for a, b in zip(out_of_frame(local, rois)[0].numpy(), gt_boxes[0].numpy(), strict=True):
        assert iou(a, b, True) == pytest.approx(1)


def test_box_fusion_averages_what_coincides_and_drops_what_only_overlaps():
    boxes = cars((0, math.pi - 0.01), (0.1, 0.03 - math.pi), (2, 0), (20, 0), (0.05, 0))
    leaders, fused = fuse(boxes, boxes_iou_bev(boxes, boxes), BoxFusionSettings())
    assert leaders.tolist() == [0, 3]
    torch.testing.assert_close(fused, cars((0.05, math.pi + 0.01), (20, 0)))  # the half turn has no say in the heading
    assert fuse(boxes[:0], torch.zeros(0, 0), BoxFusionSettings())[1].shape == (0, 7)
