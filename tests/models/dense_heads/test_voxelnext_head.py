"""The sparse centre head, against a plain loop and symmetries."""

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
from pcdet.config.settings import parse_settings
from pcdet.models import Layout
from pcdet.models.dense_heads.center_base import CenterPredictions
from pcdet.models.dense_heads.voxelnext_head import VoxelNeXtHead
from pcdet.models.postprocess.tta import mirrored
from pcdet.ops import VoxelGrid

LAYOUT = Layout(("A", "B"), VoxelGrid((-4, -3, -2, 4, 3, 2), (1, 1, 4)), channels=4)


def make_head(**keys):
    block = {"POST_PROCESSING": {"NMS_CONFIG": {"NMS_THRESH": 0.5}}} | keys
    return VoxelNeXtHead(parse_settings(VoxelNeXtHead.Settings, block, ""), LAYOUT)


@given(st.integers(0, 2**31).map(np.random.default_rng))
def test_sparse_targets_equal_a_plain_loop(rng):
    head = make_head()
    sites = np.unique(rng.integers(0, [2, 8, 6], (9, 3)), axis=0)
    gt_boxes = torch.tensor(np.column_stack([random_boxes(rng, 9), rng.integers(0, 3, 9)]).reshape(3, 3, 8))
    centers, _ = head.centers(gt_boxes)
    heatmap, rows = head.targets(centers, torch.from_numpy(sites))

    expected = np.zeros((len(sites), 2))
    for frame, box in centers.used.nonzero().tolist():
        frame_rows = np.flatnonzero(sites[:, 0] == frame)
        position = centers.positions[frame, box].numpy()
        nearest = min(frame_rows, key=lambda row: math.dist(sites[row, 1:], position), default=len(sites))
        assert rows[frame, box] == nearest
        channel = centers.classes[frame, box]
        for row, centre in itertools.product(frame_rows, (position, sites[nearest % len(sites), 1:])):
            value = math.exp(-(math.dist(sites[row, 1:], centre) ** 2) / (2 * centers.variances[frame, box]))
            expected[row, channel] = max(expected[row, channel], value)
    np.testing.assert_allclose(heatmap, expected, atol=1e-9)


def test_mirror_images_of_one_box_merge_into_it():
    head = make_head(DOUBLE_FLIP=True, SEPARATE_HEAD_CFG={"HEAD_ORDER": ["center", "center_z", "dim", "rot", "vel"]})
    images = []
    for (sx, sy), score, length in zip(((1, 1), *head.mirrors), (0.2, 0.4, 0.6, 0.8), (1, 2, 3, 6), strict=True):
        outputs = {
            "hm": torch.tensor([[score, 0.01]]).logit(),
            "center": torch.tensor([[0.25 * sx, 0.5 * sy]]),
            "center_z": torch.tensor([[1.0]]),
            "dim": torch.tensor([[math.log(length), 0, 0]]),
            "rot": torch.tensor([[0.6 * sx, 0.8 * sy]]),
            "vel": torch.tensor([[2.0 * sx, -3.0 * sy]]),
        }
        images.append(CenterPredictions(1, torch.tensor([[0, 4 + 2 * sx, 3 - sy]]), [outputs]))

    [found] = head.decode(head.merge_mirrored(images[0], images[1:]))
    expected = [2.25, -0.5, 1, 3, 1, 1, math.atan2(0.8, 0.6), 2, -3]
    assert found["pred_boxes"].tolist() == [pytest.approx(expected, abs=1e-5)]
    assert found["pred_scores"].tolist() == pytest.approx([0.5])


@torch.no_grad()
def test_with_double_flip_a_mirrored_scan_gives_mirrored_boxes():
    model, make_batch = shrunk(ROOT / "cfgs" / "nuscenes_models" / "cbgs_voxel0075_voxelnext_doubleflip.yaml")
    batch = make_batch((300, 1))
    [plain], _ = model.eval()(mirrored(batch, (1, 1), model.layout))
    [image], _ = model(mirrored(batch, (1, -1), model.layout))

    best = plain["pred_boxes"][plain["pred_scores"].argmax()]
    signs = torch.tensor([1, -1, 1, 1, 1, 1, -1, 1, -1])
    assert (image["pred_boxes"] - best * signs).abs().amax(1).min() < 1e-4
