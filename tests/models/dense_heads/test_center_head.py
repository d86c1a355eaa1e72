import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.geometry import random_boxes
from pcdet.config.settings import parse_settings
from pcdet.errors import ConfigError
from pcdet.models import Layout
from pcdet.models.dense_heads.center_head import CenterHead, CenterPredictions
from pcdet.ops import VoxelGrid

LAYOUT = Layout(("A", "B", "C"), VoxelGrid((-8, -6, -2, 8, 6, 2), (0.25, 0.25, 4)), channels=3, stride=2)
HEADS = [["C", "A"], ["B"]]


def make_head(**keys):
    block = {"CLASS_NAMES_EACH_HEAD": HEADS, "POST_PROCESSING": {"NMS_CONFIG": {"NMS_THRESH": 0.5}}} | keys
    return CenterHead(parse_settings(CenterHead.Settings, block, ""), LAYOUT)


@given(st.integers(0, 2**31), st.integers(0, 6))
def test_heatmaps_equal_a_plain_loop(seed, count):
    rng, expected = np.random.default_rng(seed), np.zeros((2, 24, 32))
    boxes = np.column_stack([random_boxes(rng, count, spread=9), rng.integers(1, 4, count)]).astype(np.float32)
    boxes = np.concatenate([boxes, boxes[:1]])  # two objects on one peak
    head, gt_boxes = make_head(), torch.from_numpy(boxes)[None]
    centers, _ = head.centers(gt_boxes)
    for (x, y, *_, label), radius in zip(boxes, centers.radii[0].tolist(), strict=False):
        column, row = int(np.clip((x + 8) * 2, 0, 31)), int(np.clip((y + 6) * 2, 0, 23))
        for i, j in np.ndindex(24, 32):
            if label != 2 and max(abs(i - row), abs(j - column)) <= radius:
                value = math.exp(-((i - row) ** 2 + (j - column) ** 2) / (2 * ((2 * radius + 1) / 6) ** 2))
                expected[int(label == 1), i, j] = max(expected[int(label == 1), i, j], value)
    np.testing.assert_allclose(centers.heatmap(3, 24, 32)[0, [2, 0]], expected, atol=1e-6)
    counts = [int(head.normalisers(gt_boxes)[f"{term}_loss_head_0"]) for term in ("hm", "loc")]
    assert counts == [max(1, (expected == 1).sum()), max(1, (boxes[:, -1] != 2).sum())]


def test_the_targets_decode_to_the_boxes_and_have_no_box_loss():
    head = make_head()
    gt_boxes = torch.tensor([[[1.3, -2.1, 0.2, 8, 4, 1.5, 2.5, 3], [-5.2, 4.4, -1, 1, 1, 2, -0.4, 2], [0] * 8]])
    centers, sites = head.centers(gt_boxes)[0], head({"spatial_features_2d": torch.zeros(1, 3, 24, 32)}).sites
    logits, codes = 20 * (head.targets(centers, sites).heat == 1) - 20.0, centers.codes(centers.cells)[0]
    predictions = CenterPredictions(
        1, sites, [logits[:, [2, 0]], logits[:, [1]]], list(codes[:2, None].expand(2, 768, 8))
    )
    assert centers.radii[0, 0] == 4  # of 16 x 8 cells: sqrt(2.4^2 + 0.36 * 128) - 2.4 = 4.8
    [found] = head.decode(predictions)
    torch.testing.assert_close(found["pred_boxes"], gt_boxes[0, :2, :7])
    assert (found["pred_labels"].tolist(), found["pred_scores"].tolist()) == ([3, 2], [0.5, 0.5])
    terms = {name: term.item() for name, term in head.losses(predictions, {"gt_boxes": gt_boxes}).items()}
    assert [terms["loc_loss_head_0"], terms["hm_loss_head_1"]] == pytest.approx([0, 0.25 * math.log(2)], abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"CLASS_NAMES_EACH_HEAD": [["A"], ["B"]]}, "does not divide"),
        ({"TARGET_ASSIGNER_CONFIG": {"FEATURE_MAP_STRIDE": 8}}, "set it to 2"),
        ({"SEPARATE_HEAD_CFG": {"HEAD_ORDER": ["center", "dim"]}}, "HEAD_ORDER must be"),
        ({"LOSS_CONFIG": {"LOSS_WEIGHTS": {"code_weights": [1] * 7}}}, "give 8"),
    ],
)
def test_mistakes(keys, message):
    with pytest.raises(ConfigError, match=message):
        make_head(**keys)
