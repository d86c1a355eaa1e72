"""Both anchor heads, against plain loops and cases worked by hand."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.geometry import iou, random_boxes
from pcdet.config.settings import parse_settings
from pcdet.errors import ConfigError
from pcdet.models import Layout
from pcdet.models.dense_heads.anchor_head import AnchorHeadSingle, AnchorPredictions
from pcdet.models.dense_heads.anchor_multi_head import AnchorHeadMulti
from pcdet.models.postprocess.selection import select_detections
from pcdet.models.postprocess.settings import PostProcessingSettings
from pcdet.ops import VoxelGrid

generators = st.integers(0, 2**31).map(np.random.default_rng)
THRESHOLDS = {"matched_threshold": 0.4, "unmatched_threshold": 0.2, "anchor_bottom_heights": [-1]}
ANCHORS = [
    {"class_name": "A", "anchor_sizes": [[4, 2, 1.5]], **THRESHOLDS},
    {"class_name": "B", "anchor_sizes": [[2, 1, 2]], **THRESHOLDS},
]


def make_head():
    settings = {"ANCHOR_GENERATOR_CONFIG": ANCHORS, "USE_DIRECTION_CLASSIFIER": True}
    layout = Layout(("A", "B"), VoxelGrid((-4, -3, -2, 4, 3, 2), (2, 2, 4)), channels=3)
    return AnchorHeadSingle(parse_settings(AnchorHeadSingle.Settings, settings, ""), layout)


def make_multi_head(order):
    settings = {"ANCHOR_GENERATOR_CONFIG": ANCHORS[::-1], "RPN_HEAD_CFGS": [{"HEAD_CLS_NAME": [n]} for n in order]}
    layout = Layout(("A", "B"), VoxelGrid((-4, -3, -2, 4, 3, 2), (1, 1, 4)), channels=4)
    return AnchorHeadMulti(parse_settings(AnchorHeadMulti.Settings, settings, ""), layout)


def upright(box):
    along_x = abs(math.cos(box[6])) > abs(math.sin(box[6]))
    return [*box[:6], 0 if along_x else math.pi / 2]


def test_anchors_span_the_range_in_checkpoint_order():
    boxes = make_head().anchors.boxes().view(3, 4, 2, 2, 7)  # y, x, class, rotation
    assert boxes[0, 0, 0, 0].tolist() == [-4, -3, -0.25, 4, 2, 1.5, 0]
    assert boxes[2, 3, 1, 1].tolist() == pytest.approx([4, 3, 0, 2, 1, 2, 1.57])


@given(generators, st.integers(0, 3))
def test_matching_equals_a_plain_loop(rng, count):
    head = make_head()
    boxes = random_boxes(rng, count)
    classes = rng.integers(1, 3, count)
    padded = np.vstack([np.column_stack([boxes, classes]), np.zeros((1, 8))])
    matches = head.anchors.match(torch.tensor(padded[None], dtype=torch.float32))

    anchors = head.anchors.boxes().tolist()
    anchor_classes = np.arange(len(anchors)) // 2 % 2 + 1
    ious = np.reshape([iou(upright(a), upright(b)) for a in anchors for b in boxes], (len(anchors), count))
    ious *= anchor_classes[:, None] == classes
    ties = (ious > 0) & (ious > ious.max(0) - 1e-5)
    for number, label in enumerate(matches.labels[0].tolist()):
        best = ious[number].max(initial=0)
        if ties[number].any() and best < 0.4 and ties[:, ties[number]].sum(0).min() > 1:
            continue  # rounding decides among equal overlaps
        if best >= 0.4 or ties[number].any():
            assert label == anchor_classes[number]
            matched_box = matches.boxes[0, number].tolist()
            assert iou(upright(anchors[number]), upright(matched_box)) == pytest.approx(best, abs=1e-5)
        elif best < 0.2:
            assert label == 0
        else:
            assert label == -1


def test_losses_by_hand():
    head = make_head()
    gt_boxes = torch.zeros(2, 1, 8)  # the second frame is a negative
    gt_boxes[0, 0] = torch.tensor([-4, -3, 0, 2, 1, 2, 0, 2])
    labels = head.anchors.match(gt_boxes).labels
    assert (labels > 0).sum() == 1
    assert (labels < 0).sum() == 1

    codes = torch.tensor([1.0, 0.1, 0, 0, 0, 0, math.pi]).expand(2, 48, 7)
    terms = head.losses(AnchorPredictions(torch.zeros(2, 48, 2), codes, torch.zeros(2, 48, 2)), {"gt_boxes": gt_boxes})
    focal = 0.25 * math.log(2) * (0.25 + 0.75 * (47 * 2 - 1 + 48 * 2))
    smooth_l1 = (1 - 1 / 18) + 0.1**2 * 9 / 2
    expected = {"rpn_loss_cls": focal / 2, "rpn_loss_loc": 2 * smooth_l1 / 2, "rpn_loss_dir": 0.2 * math.log(2) / 2}
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, rel=1e-5)


@given(generators)
def test_the_losses_are_the_same_where_a_device_computes_every_anchor(rng):
    head = make_head()
    classes = rng.integers(1, 3, 8)
    batch = {"gt_boxes": torch.tensor(np.column_stack([random_boxes(rng, 8), classes])).float().view(2, 4, 8)}
    outputs = AnchorPredictions(*(torch.randn(2, 48, values, requires_grad=True) for values in (2, 7, 2)))

    def losses_and_gradients():
        terms = head.losses(outputs, batch)
        return terms, torch.autograd.grad(sum(terms.values()), outputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False)
        expected = losses_and_gradients()
    torch.testing.assert_close(losses_and_gradients(), expected)


def test_an_anchor_scores_only_the_classes_of_its_group():
    head = make_multi_head("BA")
    candidates = head.decode(head({"spatial_features_2d": torch.zeros(1, 4, 6, 8)}))
    assert candidates.logits.isfinite()[0, :4].tolist() == [[False, True]] * 2 + [[True, False]] * 2
    block = {"SCORE_THRESH": 0, "NMS_CONFIG": {"NMS_THRESH": 1, "MULTI_CLASSES_NMS": True}}
    [found] = select_detections(candidates, parse_settings(PostProcessingSettings, block, ""))
    assert len(found["pred_labels"]) == 6 * 8 * 4


def test_the_groups_must_have_the_anchors_order():
    with pytest.raises(ConfigError, match="in this order: B, A"):
        make_multi_head("AB")
