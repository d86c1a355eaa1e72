"""A sample, and a whole step of `second.yaml`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.inputs import Inputs
from benchmarks.speed.measure import Figure, Runs, alternate, beside_the_limit, threads
from pcdet.config.settings import parse_settings
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.models import Batch
from pcdet.ops.cpu import convolution as cpu
from pcdet.training import GuardedStep
from pcdet.training.optimizers import build_optimizer
from pcdet.training.settings import OptimizationSettings

_SAMPLES = 16


def sample(inputs: Inputs) -> Iterator[Figure]:
    """On the largest scans, since some sets come cut to the camera's view."""
    samples = inputs.samples
    sizes = {
        frame: Path(samples.source.location(index)).stat().st_size
        for index, frame in enumerate(samples.source.frame_ids)
    }
    frames = samples.frames(Request(0, range(len(samples))))
    whole = [position for position, frame in enumerate(frames) if sizes[frame] > 0.8 * max(sizes.values())][:_SAMPLES]
    [times] = alternate({"": lambda: all(map(inputs.batch, whole))}, 4 * inputs.rounds).values()
    points = sum(sizes[frames[position]] for position in whole) // (16 * len(whole))
    detail = f"{len(whole)} scans of {points:,} points, from the file through pasting to a batch"
    yield Figure("A training sample", times.scaled(1 / len(whole)), "ms", detail, at_most=8)


def step(inputs: Inputs) -> Iterator[Figure]:
    model: Any = inputs.second()
    settings = parse_settings(OptimizationSettings, inputs.experiment.config["OPTIMIZATION"], "OPTIMIZATION")
    batch, optimizer = inputs.batch(*range(settings.batch_size_per_gpu)), build_optimizer(model, settings)
    guarded = GuardedStep(model, optimizer, max_grad_norm=settings.grad_norm_clip)
    done, predictions = _forward(model, batch)
    with model.backbone_2d.blocks[0].register_forward_hook(lambda *_: None):  # every layer then sees the whole map
        nominal, _ = _forward(model, batch)

    def the_rest() -> None:
        outputs = type(predictions)(*(own.detach().requires_grad_() for own in predictions))
        torch.stack(list(model.dense_head.losses(outputs, batch).values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.grad_norm_clip or 1)
        optimizer.step()

    with threads(2):
        times, limit = beside_the_limit({"step": lambda: guarded(batch), "rest": the_rest}, max(1, inputs.rounds // 2))
    for title, operations, bar in (
        ("A training step, two threads", nominal, 1.6),
        ("The same, without the work that it skips", done, None),
    ):
        at_the_limit = Runs(3 * operations / 1e6 / rate for rate in limit)
        detail = f"{3 * operations / 1e9:,.0f} GFLOP in {times['step']} ms; the limit is {limit} GFLOP/s"
        yield Figure(title, times["step"] / at_the_limit, "x its arithmetic", detail, at_most=bar)
    share = (times["rest"] / times["step"]).scaled(100)
    yield Figure("Its targets, losses and optimiser", share, "%", f"{times['rest']} ms", at_most=5)


@torch.no_grad()
def _forward(model: Any, batch: Batch) -> tuple[int, Any]:
    """The operations in its convolutions, of which backward has twice as many, and its predictions."""
    sparse_operations, convolve = [], cpu.convolve

    def counting(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
        sparse_operations.append(2 * int((table >= 0).sum()) * weight[0].numel())
        return convolve(features, weight, table)

    with mock.patch.object(cpu, "convolve", counting), FlopCounterMode(display=False) as dense:
        _, predictions = model.first_stage(batch)
    return dense.get_total_flops() + sum(sparse_operations), predictions
