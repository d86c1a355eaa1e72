import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.geometry import random_boxes
from pcdet.models.targets.box_coder import decode_boxes, direction_bin, encode_boxes, turn_into_bin

generators = st.integers(0, 2**31).map(np.random.default_rng)


@given(generators)
def test_a_box_survives_coding_and_a_half_turn(rng):
    boxes = torch.tensor(random_boxes(rng, 10))
    anchors = torch.tensor(random_boxes(rng, 10))
    torch.testing.assert_close(decode_boxes(encode_boxes(boxes, anchors), anchors), boxes)
    restored = turn_into_bin(boxes[:, 6] + math.pi, direction_bin(boxes[:, 6], 0.78, 2), 0.78, 0, 2)
    torch.testing.assert_close((restored - boxes[:, 6]).cos(), torch.ones(10).double())


@given(generators)
def test_sine_and_cosine_codes_keep_heading_and_velocity(rng):
    boxes = torch.tensor(np.hstack([random_boxes(rng, 5), rng.random((5, 2))]))
    anchors = torch.tensor(random_boxes(rng, 5))
    boxes[:, 6] = boxes[:, 6].sin().atan2(boxes[:, 6].cos())
    torch.testing.assert_close(decode_boxes(encode_boxes(boxes, anchors, True), anchors, True), boxes)


def test_a_nan_heading_gives_a_valid_bin():
    assert direction_bin(torch.tensor([math.nan, math.inf]), 0.78, 2).tolist() == [0, 0]
