"""Whole sparse backbones, tables included. spconv's CPU build gives wrong values on more than one thread."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.spconv_peer import SpconvBackbone
from benchmarks.speed.inputs import Inputs
from benchmarks.speed.measure import Figure, Job, alternate, check_equal, per_item, threads
from pcdet.models import Batch
from pcdet.ops.cpu.convolution import VECTOR_BYTES

FRAMES = 4
DIRECTIONS = {"forward": False, "forward and backward": True}  # with whether backward runs


def run_backbone(backbone: Any, batches: Sequence[Batch], backward: bool) -> Any:
    """Runs a sparse backbone in training mode, on one batch after another.

    Args:
        backbone: pcdet's or spconv's.
        batches: With the features of the voxel encoder.
        backward: Whether to compute the gradients too.

    Returns:
        The last batch's output, which is a sparse tensor.
    """
    for batch in batches:
        backbone.zero_grad()
        with torch.set_grad_enabled(backward):
            output = backbone(batch.copy())["encoded_spconv_tensor"]
            if backward:
                # The peers order their rows differently, so a row's weight in the loss comes from its site.
                row_weights = output.indices[:, 2:].sum(1, keepdim=True).sin()
                loss = (output.features * row_weights).sum()
                loss.backward()
    return output


def against_spconv(inputs: Inputs) -> Iterator[Figure]:
    """SECOND's backbone beside spconv's, and CenterPoint's if there is a scan for it."""
    bar = 1.5
    if VECTOR_BYTES == 64:  # AVX-512
        bar = 2
    batches = [inputs.batch(position) for position in range(FRAMES)]
    yield from _compare("SECOND", inputs.second(), batches, inputs.rounds, bar)
    if inputs.nuscenes_scan:
        model, batch = inputs.centerpoint()
        yield from _compare("CenterPoint", model, [batch], inputs.rounds, None)


def _compare(name: str, model: Any, batches: list[Batch], rounds: int, bar: float | None) -> Iterator[Figure]:
    encoded = [model.vfe(batch) for batch in batches]
    ours = model.backbone_3d
    theirs = SpconvBackbone(ours)
    _check_agreement(name, ours, theirs, encoded[0])
    for direction, backward in DIRECTIONS.items():
        jobs = {
            "pcdet": partial(run_backbone, ours, encoded, backward),
            "spconv": partial(run_backbone, theirs, encoded, backward),
        }
        times = alternate(jobs, rounds)
        speed = times["spconv"] / times["pcdet"]
        yield Figure(f"{name}'s backbone, {direction}", speed, "x spconv", per_item(times, len(batches)), at_least=bar)


def _check_agreement(name: str, ours: Any, theirs: Any, batch: Batch) -> None:
    our_output = run_backbone(ours, [batch], backward=True).dense()
    their_output = run_backbone(theirs, [batch], backward=True).dense()
    check_equal(f"{name}'s outputs", [our_output], [their_output], 1e-4)

    our_gradients = [parameter.grad for parameter in ours.parameters()]
    their_gradients = [parameter.grad for parameter in theirs.parameters()]
    check_equal(f"{name}'s gradients", our_gradients, their_gradients, 2e-2)  # a ReLU at zero may fall either way


def on_two_threads(inputs: Inputs) -> Iterator[Figure]:
    """What SECOND's backbone gains from a second thread. A dense product shows what the machine has to give."""
    model: Any = inputs.second()
    matrix = torch.randn(1536, 1536)
    dense_job = partial(torch.mm, matrix, matrix)
    groupings = {
        "frame by frame": [model.vfe(inputs.batch(position)) for position in range(FRAMES)],
        f"batches of {FRAMES}": [model.vfe(inputs.batch(*range(FRAMES)))],
    }
    for grouping, batches in groupings.items():
        for direction, backward in DIRECTIONS.items():
            job = partial(run_backbone, model.backbone_3d, batches, backward)
            yield _gain_of_two_threads(f"Two threads, {grouping}, {direction}", job, dense_job, inputs.rounds)


def _gain_of_two_threads(title: str, job: Job, dense_job: Job, rounds: int) -> Figure:
    jobs = {
        "one": threads(1)(job),
        "two": threads(2)(job),
        "dense on one": threads(1)(dense_job),
        "dense on two": threads(2)(dense_job),
    }
    times = alternate(jobs, rounds)
    dense_on_one = times.pop("dense on one")
    dense_on_two = times.pop("dense on two")
    detail = f"{per_item(times, FRAMES)}; torch.mm gains {dense_on_one / dense_on_two}"
    return Figure(title, times["one"] / times["two"], "x one", detail, at_least=1.7)
