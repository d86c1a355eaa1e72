import copy
import pickle

import numpy as np
import pytest
import torch

from pcdet.evaluation import FrameBoxes
from pcdet.structures import Boxes


def numbered(count, start=0):
    """Every value of a box is its number, so a field on the wrong box shows."""
    numbers = np.arange(start, start + count)
    return Boxes(np.tile(numbers[:, None], 7).astype(np.float32), ids=numbers, corners=np.tile(numbers[:, None], 2))


def assert_numbers(boxes, expected):
    assert len(boxes) == len(expected)
    assert boxes.boxes[:, 0].tolist() == boxes.ids.tolist() == boxes.corners[:, 1].tolist() == expected


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_fields_follow_their_boxes(convert):
    boxes = numbered(4).map(convert)
    assert_numbers(boxes[boxes.ids % 2 == 1], [1, 3])
    assert_numbers(boxes[convert([3, 0, 0])], [3, 0, 0])
    assert_numbers(boxes[1:3], [1, 2])
    assert_numbers(boxes[-1], [3])
    assert_numbers(boxes[boxes.ids > 9], [])
    assert_numbers(Boxes.concatenate([boxes[2:], boxes[:0], numbered(1, start=7).map(convert)]), [2, 3, 7])
    assert_numbers(pickle.loads(pickle.dumps(boxes)), [0, 1, 2, 3])
    assert_numbers(copy.deepcopy(boxes), [0, 1, 2, 3])


def test_replace_adds_and_removes_fields_and_leaves_the_original():
    boxes = numbered(2)
    changed = boxes.replace(scores=np.ones(2), corners=None)
    assert list(changed.fields) == ["ids", "scores"]
    assert list(boxes.fields) == ["ids", "corners"]
    assert changed.boxes is boxes.boxes


def test_a_named_tuple_converts():
    boxes = Boxes.of(FrameBoxes(np.zeros((1, 7)), np.array(["Car"])))
    assert boxes.names.tolist() == ["Car"]
    assert list(boxes.fields) == ["names"]
    assert Boxes.of(boxes) is boxes


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: Boxes(np.zeros((2, 6))), ValueError, r"not \[2, 6\]"),
        (lambda: Boxes(np.zeros(7)), ValueError, r"not \[7\]"),
        (lambda: Boxes([[0] * 7]), TypeError, "not a list"),
        (lambda: numbered(2).replace(scores=np.ones(3)), ValueError, r"2 boxes, but `scores` has the shape \[3\]"),
        (lambda: numbered(2).replace(boxes=np.zeros((1, 7))), ValueError, "1 boxes, but `ids`"),
        (lambda: numbered(2).replace(scores=torch.ones(2)), TypeError, "`scores` is a Tensor"),
        (lambda: numbered(2).replace(map=np.ones(2)), ValueError, "cannot be called `map`"),
        (lambda: numbered(2).scores, AttributeError, "no field `scores`"),
        (lambda: setattr(numbered(2), "ids", np.ones(2)), AttributeError, "replace"),
        (lambda: list(numbered(2)), TypeError, "not iterable"),
        (lambda: Boxes.concatenate([]), ValueError, "at least one"),
        (lambda: Boxes.concatenate([numbered(1), numbered(1).replace(ids=None)]), ValueError, "the same ones"),
    ],
)
def test_misuse_is_refused(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()
