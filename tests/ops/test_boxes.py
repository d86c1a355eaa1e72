import math

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.geometry import iou, polygon, random_boxes
from pcdet.ops import boxes_iou_3d, boxes_iou_bev, nms_bev, points_in_boxes

pytestmark = pytest.mark.usefixtures("backend")
generators = st.integers(0, 2**31).map(np.random.default_rng)


@given(generators, st.integers(0, 5), st.integers(0, 5), st.sampled_from([torch.float32, torch.float64]))
def test_iou_equals_polygon_clipping(rng, rows, columns, dtype):
    a = random_boxes(rng, rows)
    b = random_boxes(rng, columns)
    for function, with_height in ((boxes_iou_bev, False), (boxes_iou_3d, True)):
        expected = np.reshape([iou(x, y, with_height) for x in a for y in b], (rows, columns))
        got = function(torch.tensor(a, dtype=dtype), torch.tensor(b, dtype=dtype)).numpy()
        np.testing.assert_allclose(got, expected, atol=1e-5)
        assert np.array_equal(got == 0, expected == 0)


@given(generators, st.sampled_from([0, math.pi, -2 * math.pi]))
def test_a_box_covers_itself_far_from_the_origin(rng, turn):
    boxes = torch.tensor(random_boxes(rng, 20, spread=80), dtype=torch.float32)
    turned = boxes + torch.tensor([0, 0, 0, 0, 0, 0, turn])
    np.testing.assert_allclose(boxes_iou_3d(boxes, turned, aligned=True), 1, atol=1e-4)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ([4, 0, 0, 4, 2, 1, 0], 0),  # they share an edge
        ([2, 0, 0, 4, 2, 1, 0], 1 / 3),
        ([0, 0, 0, 2, 4, 1, math.pi / 2], 1),
        ([0, 0, 0, 0, 0, 0, 0], 0),
        ([math.nan, 0, 0, 4, 2, 1, 0], 0),
    ],
)
def test_coincident_edges_and_degenerate_boxes(other, expected):
    got = boxes_iou_bev(torch.tensor([[0.0, 0, 0, 4, 2, 1, 0]]), torch.tensor([other], dtype=torch.float32))
    assert got.item() == pytest.approx(expected, abs=1e-6)


@given(generators, st.integers(0, 25), st.sampled_from([0.0, 0.01, 0.3, 0.7]))
def test_nms_is_greedy_suppression(rng, count, threshold):
    boxes = random_boxes(rng, count)
    scores = rng.integers(0, 10, count) / 10
    kept = []
    for candidate in np.argsort(-scores, kind="stable"):
        if all(iou(boxes[candidate], boxes[better]) <= threshold for better in kept):
            kept.append(candidate)
    assert nms_bev(torch.tensor(boxes), torch.tensor(scores), threshold).tolist() == kept


@given(generators, st.integers(0, 4), st.integers(0, 200), st.sampled_from([0.0, 0.3]))
def test_points_in_boxes(rng, count, size, margin):
    boxes = random_boxes(rng, count)
    points = rng.uniform(-4, 4, (size, 3))
    widened = boxes + np.array([0, 0, 0, 2, 2, 0, 0]) * margin
    expected = [
        shapely.contains_xy(polygon(row), *points.T[:2]) & (abs(points[:, 2] - row[2]) <= row[5] / 2) for row in widened
    ]
    got = points_in_boxes(torch.tensor(points), torch.tensor(boxes), margin)
    assert np.array_equal(got, np.reshape(expected, (count, size)))


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="7 or more"):
        boxes_iou_bev(torch.zeros(2, 5), torch.zeros(2, 7))
    with pytest.raises(ValueError, match="as many scores"):
        nms_bev(torch.zeros(2, 7), torch.zeros(3), 0.5)
