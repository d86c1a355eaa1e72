from unittest import mock

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from pcdet.datasets import box_points
from pcdet.ops import points_in_boxes


@given(st.integers(0, 60), st.integers(0, 12), st.integers(1, 300))
def test_blocks_give_what_one_whole_mask_would_and_stay_within_their_size(points, boxes, largest):
    rng = np.random.default_rng([points, boxes])
    points = rng.uniform(0, 4, (points, 4)).astype(np.float32)
    boxes = rng.uniform(0.5, 4, (boxes, 7)).astype(np.float32)
    whole = points_in_boxes(torch.from_numpy(points), torch.from_numpy(boxes), 0.1).numpy()
    first = [next((box for box in range(len(boxes)) if whole[box, point]), -1) for point in range(len(points))]
    with mock.patch.multiple(box_points, _LARGEST_MASK=largest, points_in_boxes=mock.Mock(wraps=points_in_boxes)):
        assert [mask.tolist() for mask in box_points.box_masks(points, boxes, 0.1)] == whole.tolist()
        assert box_points.in_any_box(points, boxes, 0.1).tolist() == whole.any(0).tolist()
        assert box_points.first_box(points, boxes, 0.1).tolist() == first
        for call in box_points.points_in_boxes.call_args_list:
            assert len(call.args[1]) == 1 or len(call.args[1]) * len(points) <= largest
