"""Whole sparse backbones, tables included. spconv's CPU build gives wrong values on more than one thread."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.spconv_peer import SpconvBackbone
from benchmarks.speed.inputs import Inputs
from benchmarks.speed.measure import Figure, alternate, check_equal, per_item, threads
from pcdet.models import Batch
from pcdet.ops.cpu.convolution import VECTOR_BYTES

FRAMES = 4
DIRECTIONS = {"forward": False, "forward and backward": True}


def run_backbone(backbone: Any, batches: Sequence[Batch], backward: bool) -> Any:
    """In training mode. Returns the last output."""
    for batch in batches:
        backbone.zero_grad()
        with torch.set_grad_enabled(backward):
            output = backbone(batch.copy())["encoded_spconv_tensor"]
            if backward:
                (output.features * output.indices[:, 2:].sum(1, keepdim=True).sin()).sum().backward()
    return output


def against_spconv(inputs: Inputs) -> Iterator[Figure]:
    batches = [inputs.batch(position) for position in range(FRAMES)]
    yield from _compare("SECOND", inputs.second(), batches, inputs.rounds, 2 if VECTOR_BYTES == 64 else 1.5)
    if inputs.nuscenes_scan:
        model, batch = inputs.centerpoint()
        yield from _compare("CenterPoint", model, [batch], inputs.rounds, None)


def _compare(name: str, model: Any, batches: list[Batch], rounds: int, bar: float | None) -> Iterator[Figure]:
    batches, peers = list(map(model.vfe, batches)), {"pcdet": model.backbone_3d}
    peers["spconv"] = SpconvBackbone(model.backbone_3d)
    ours, theirs = (run_backbone(own, batches[:1], backward=True).dense() for own in peers.values())
    check_equal(f"{name}'s outputs", [ours], [theirs], 1e-4)
    ours, theirs = ([parameter.grad for parameter in own.parameters()] for own in peers.values())
    check_equal(f"{name}'s gradients", ours, theirs, 2e-2)  # a ReLU at zero may fall either way
    for direction, backward in DIRECTIONS.items():
        times = alternate({who: partial(run_backbone, own, batches, backward) for who, own in peers.items()}, rounds)
        speed = times["spconv"] / times["pcdet"]
        yield Figure(f"{name}'s backbone, {direction}", speed, "x spconv", per_item(times, len(batches)), bar)


def on_two_threads(inputs: Inputs) -> Iterator[Figure]:
    model: Any = inputs.second()
    matrix = torch.randn(1536, 1536)
    groupings = {
        "frame by frame": [model.vfe(inputs.batch(position)) for position in range(FRAMES)],
        f"batches of {FRAMES}": [model.vfe(inputs.batch(*range(FRAMES)))],
    }
    for (grouping, batches), (direction, backward) in itertools.product(groupings.items(), DIRECTIONS.items()):
        job = partial(run_backbone, model.backbone_3d, batches, backward)
        turns = {"one": threads(1)(job), "two": threads(2)(job)}
        turns |= {f"mm {count}": threads(count)(partial(torch.mm, matrix, matrix)) for count in (1, 2)}
        times = alternate(turns, inputs.rounds)
        dense = times.pop("mm 1") / times.pop("mm 2")
        title, detail = f"Two threads, {grouping}, {direction}", f"{per_item(times, FRAMES)}; torch.mm gains {dense}"
        yield Figure(title, times["one"] / times["two"], "x one", detail, at_least=1.7)
