"""A head that returns a wrong shape is named, and the frames are not blamed."""

import pytest
import torch

from harness.runs import tiny_batch, tiny_experiment
from pcdet.errors import ConfigError
from pcdet.models import Candidates
from pcdet.training import GuardedStep


@pytest.fixture
def model(scenes):
    return tiny_experiment(scenes).build_model()


def spoil_result(head, method, spoil):
    right = getattr(head, method)
    setattr(head, method, lambda *arguments: spoil(right(*arguments)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda terms: terms | {"each": torch.ones(4)}, r"a tensor of shape \[4\] as its loss term each"),
        (lambda terms: terms | {"read": 0.5}, "a float as its loss term read"),
        (lambda terms: sum(terms.values()), "no loss terms"),
        (lambda terms: {}, "no loss terms"),
    ],
)
def test_a_wrong_loss_stops_the_step(model, scenes, spoil, message):
    spoil_result(model.dense_head, "losses", spoil)
    step = GuardedStep(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ConfigError, match=rf"MODEL.DENSE_HEAD \(AnchorHeadSingle\) gave {message}"):
        step(tiny_batch(scenes))


def test_a_term_with_one_element_counts_as_a_number(model, scenes):
    batch = tiny_batch(scenes)
    without = model(batch)[0]["loss"]
    spoil_result(model.dense_head, "losses", lambda terms: terms | {"extra": torch.tensor([2.0])})
    torch.testing.assert_close(model(batch)[0]["loss"], without + 2)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda found: Candidates(found.boxes, found.logits.mT),
        lambda found: Candidates(found.boxes.mT, found.logits.mT),
        lambda found: Candidates(found.boxes, found.logits[..., 0]),
        lambda found: Candidates(found.boxes[..., :6], found.logits),
        lambda found: Candidates(found.logits, found.boxes),
        lambda found: Candidates(found.boxes, found.logits.repeat(1, 1, 2)),  # as with a background class
        tuple,
    ],
)
def test_wrong_candidates_are_refused(model, scenes, spoil):
    spoil_result(model.dense_head, "decode", spoil)
    with pytest.raises(ConfigError, match=r"(?s)AnchorHeadSingle\) decoded .*\[B, N, 7 or 9\] and \[B, N, 1\]"):
        model.eval()(tiny_batch(scenes, training=False))
