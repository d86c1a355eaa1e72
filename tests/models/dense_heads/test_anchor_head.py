import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.geometry import iou, random_boxes
from pcdet.config.settings import parse_settings
from pcdet.models import Candidates, Layout
from pcdet.models.dense_heads.anchor_head import AnchorHeadSingle, AnchorPredictions
from pcdet.models.postprocess.selection import PostProcessing, count_recalled, select_detections
from pcdet.models.targets.box_coder import decode_boxes, direction_bin, encode_boxes, turn_into_bin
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


def upright(box):
    along_x = abs(math.cos(box[6])) > abs(math.sin(box[6]))
    return [*box[:6], 0 if along_x else math.pi / 2]


def test_anchors_span_the_range_in_checkpoint_order():
    boxes = make_head().anchors.boxes().view(3, 4, 2, 2, 7)  # y, x, class, rotation
    assert boxes[0, 0, 0, 0].tolist() == [-4, -3, -0.25, 4, 2, 1.5, 0]
    assert boxes[2, 3, 1, 1].tolist() == pytest.approx([4, 3, 0, 2, 1, 2, 1.57])


@given(generators, st.integers(0, 3))
def test_matching_equals_a_plain_loop(rng, count):
    head, boxes, classes = make_head(), random_boxes(rng, count), rng.integers(1, 3, count)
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
        assert label == (anchor_classes[number] if best >= 0.4 or ties[number].any() else 0 if best < 0.2 else -1)
        if label > 0:
            assert iou(upright(anchors[number]), upright(matches.boxes[0, number].tolist())) == pytest.approx(
                best, abs=1e-5
            )


@given(generators)
def test_a_box_survives_coding_and_a_half_turn(rng):
    boxes, anchors = (torch.tensor(random_boxes(rng, 10)) for _ in range(2))
    torch.testing.assert_close(decode_boxes(encode_boxes(boxes, anchors), anchors), boxes)
    restored = turn_into_bin(boxes[:, 6] + math.pi, direction_bin(boxes[:, 6], 0.78, 2), 0.78, 0, 2)
    torch.testing.assert_close((restored - boxes[:, 6]).cos(), torch.ones(10).double())


def test_a_nan_heading_gives_a_valid_bin():
    assert direction_bin(torch.tensor([math.nan, math.inf]), 0.78, 2).tolist() == [0, 0]


def test_losses_by_hand():
    head = make_head()
    gt_boxes = torch.zeros(2, 1, 8)  # the second frame is a negative
    gt_boxes[0, 0] = torch.tensor([-4, -3, 0, 2, 1, 2, 0, 2])
    labels = head.anchors.match(gt_boxes).labels
    assert ((labels > 0).sum(), (labels < 0).sum()) == (1, 1)
    codes = torch.zeros(2, 48, 7)
    codes[..., 0], codes[..., 1], codes[..., 6] = 1.0, 0.1, math.pi
    terms = head.losses(AnchorPredictions(torch.zeros(2, 48, 2), codes, torch.zeros(2, 48, 2)), {"gt_boxes": gt_boxes})
    focal = 0.25 * math.log(2) * (0.25 + 0.75 * (47 * 2 - 1 + 48 * 2))
    smooth_l1 = (1 - 1 / 18) + 0.1**2 * 9 / 2
    expected = {"rpn_loss_cls": focal / 2, "rpn_loss_loc": 2 * smooth_l1 / 2, "rpn_loss_dir": 0.2 * math.log(2) / 2}
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, rel=1e-5)


@given(generators)
def test_the_losses_are_the_same_where_a_device_computes_every_anchor(rng):
    head, classes = make_head(), rng.integers(1, 3, 8)
    batch = {"gt_boxes": torch.tensor(np.column_stack([random_boxes(rng, 8), classes])).float().view(2, 4, 8)}
    outputs = AnchorPredictions(*(torch.randn(2, 48, values, requires_grad=True) for values in (2, 7, 2)))

    def losses_and_gradients():
        terms = head.losses(outputs, batch)
        return terms, torch.autograd.grad(sum(terms.values()), outputs)

    with pytest.MonkeyPatch.context() as patch:
        for module in ("anchors", "anchor_head"):
            patch.setattr(f"pcdet.models.dense_heads.{module}.worth_computing", lambda mask: ...)
        expected = losses_and_gradients()
    torch.testing.assert_close(losses_and_gradients(), expected)


@pytest.mark.parametrize(("per_class", "labels"), [(False, [2, 1]), (True, [1, 1, 2])])
def test_post_processing(per_class, labels):
    boxes = torch.tensor([[[x, 0, 0, 4, 2, 1, 0] for x in (0, 0.5, 10, 20, math.nan)]])
    scores = torch.tensor([[[0.8, 0.01], [0.01, 0.9], [0.5, 0.01], [0.2, 0.2], [0.99, 0.99]]])
    block = {"SCORE_THRESH": 0.5, "NMS_CONFIG": {"NMS_THRESH": 0.1, "MULTI_CLASSES_NMS": per_class}}
    settings = parse_settings(PostProcessing, block, "")
    found = select_detections(Candidates(boxes, scores.logit()), settings)
    assert found[0]["pred_labels"].tolist() == labels
    truth = torch.tensor([[11.0, 0, 0, 4, 2, 1, 0], [20, 0, 0, 4, 2, 1, 0], [0] * 7])
    assert count_recalled([found[0]["pred_boxes"]], [truth], settings) == {
        "gt": 2,
        "rcnn_0.3": 1,
        "rcnn_0.5": 1,
        "rcnn_0.7": 0,
    }
