"""The dense centre head, against a plain loop and cases worked by hand."""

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
from pcdet.models.dense_heads.center_base import CenterPredictions
from pcdet.models.dense_heads.center_head import CenterHead
from pcdet.ops import VoxelGrid

LAYOUT = Layout(("A", "B", "C"), VoxelGrid((-8, -6, -2, 8, 6, 2), (0.25, 0.25, 4)), channels=3, stride=2)
GROUPS = [["C", "A"], ["B"]]


def make_head(**keys):
    block = {"CLASS_NAMES_EACH_HEAD": GROUPS, "POST_PROCESSING": {"NMS_CONFIG": {"NMS_THRESH": 0.5}}} | keys
    return CenterHead(parse_settings(CenterHead.Settings, block, ""), LAYOUT)


def outputs_everywhere(logits, code):
    """A group's outputs, with one box code at every site."""
    center, center_z, dim, rot = code.expand(len(logits), 8).split([2, 1, 3, 2], dim=1)
    return {"hm": logits, "center": center, "center_z": center_z, "dim": dim, "rot": rot}


@given(st.integers(0, 2**31), st.integers(0, 6))
def test_heatmaps_equal_a_plain_loop(seed, count):
    rng = np.random.default_rng(seed)
    boxes = np.column_stack([random_boxes(rng, count, spread=9), rng.integers(1, 4, count)]).astype(np.float32)
    boxes = np.concatenate([boxes, boxes[:1]])  # two objects on one peak
    head = make_head()
    gt_boxes = torch.from_numpy(boxes)[None]
    centers, _ = head.centers(gt_boxes)

    expected = np.zeros((2, 24, 32))  # of the first group
    for (x, y, *_, label), radius in zip(boxes, centers.radii[0].tolist(), strict=False):
        column = int(np.clip((x + 8) * 2, 0, 31))
        row = int(np.clip((y + 6) * 2, 0, 23))
        channel = int(label == 1)
        for i, j in np.ndindex(24, 32):
            if label != 2 and max(abs(i - row), abs(j - column)) <= radius:
                value = math.exp(-((i - row) ** 2 + (j - column) ** 2) / (2 * ((2 * radius + 1) / 6) ** 2))
                expected[channel, i, j] = max(expected[channel, i, j], value)
    np.testing.assert_allclose(centers.heatmap(3, 24, 32)[0, [2, 0]], expected, atol=1e-6)

    normalisers = head.normalisers(gt_boxes)
    assert int(normalisers["hm_loss_head_0"]) == max(1, (expected == 1).sum())
    assert int(normalisers["loc_loss_head_0"]) == max(1, (boxes[:, -1] != 2).sum())


def test_the_targets_decode_to_the_boxes_and_have_no_box_loss():
    head = make_head()
    gt_boxes = torch.tensor([[[1.3, -2.1, 0.2, 8, 4, 1.5, 2.5, 3], [-5.2, 4.4, -1, 1, 1, 2, -0.4, 2], [0] * 8]])
    centers, _ = head.centers(gt_boxes)
    assert centers.radii[0, 0] == 4  # of 16 x 8 cells: sqrt(2.4^2 + 0.36 * 128) - 2.4 = 4.8

    sites = head({"spatial_features_2d": torch.zeros(1, 3, 24, 32)}).sites
    logits = 20 * (head.targets(centers, sites).heatmap == 1) - 20.0
    codes = centers.codes(centers.cells)[0]
    outputs = [outputs_everywhere(logits[:, [2, 0]], codes[0]), outputs_everywhere(logits[:, [1]], codes[1])]
    predictions = CenterPredictions(1, sites, outputs)

    [found] = head.decode(predictions)
    torch.testing.assert_close(found["pred_boxes"], gt_boxes[0, :2, :7])
    assert found["pred_labels"].tolist() == [3, 2]
    assert found["pred_scores"].tolist() == [0.5, 0.5]
    terms = head.losses(predictions, {"gt_boxes": gt_boxes})
    assert terms["loc_loss_head_0"].item() == pytest.approx(0, abs=1e-6)
    assert terms["hm_loss_head_1"].item() == pytest.approx(0.25 * math.log(2), abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"CLASS_NAMES_EACH_HEAD": [["A"], ["B"]]}, "does not divide"),
        ({"TARGET_ASSIGNER_CONFIG": {"FEATURE_MAP_STRIDE": 8}}, "set it to 2"),
        ({"SEPARATE_HEAD_CFG": {"HEAD_ORDER": ["center", "dim"]}}, "HEAD_ORDER must be"),
        (
            {"SEPARATE_HEAD_CFG": {"HEAD_DICT": {"mass": {"out_channels": 1}}}},
            "(?s)no head branch is named mass.*plugin",
        ),
        ({"SEPARATE_HEAD_CFG": {"HEAD_DICT": {"dim": {"out_channels": 2}}}}, "dim.out_channels is 2, but .* has 3"),
        ({"SEPARATE_HEAD_CFG": {"HEAD_DICT": {"vel": {}}}}, "vel is a part of a box, but HEAD_ORDER has only"),
        ({"SEPARATE_HEAD_CFG": {"HEAD_DICT": {"hm": {}}}}, "use NUM_HM_CONV"),
        ({"SEPARATE_HEAD_CFG": {"HEAD_DICT": ["dim"]}}, "HEAD_DICT should be a block"),
        ({"POST_PROCESSING": {"USE_IOU_TO_RECTIFY_SCORE": True, "NMS_CONFIG": {"NMS_THRESH": 1}}}, "entry `iou`"),
        ({"LOSS_CONFIG": {"LOSS_WEIGHTS": {"code_weights": [1] * 7}}}, "give 8"),
    ],
)
def test_mistakes(keys, message):
    with pytest.raises(ConfigError, match=message):
        make_head(**keys)
