"""A sample, and a whole step of `second.yaml`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.inputs import Inputs
from benchmarks.speed.measure import Figure, Runs, beside_the_limit, threads, time_alone
from pcdet.config.settings import parse_settings
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.models import Batch
from pcdet.ops.cpu import convolution as cpu_kernels
from pcdet.training import GuardedStep
from pcdet.training.optimizers import build_optimizer
from pcdet.training.settings import OptimizationSettings

_SAMPLES = 16
_BYTES_PER_POINT = 16  # in KITTI's files


def sample(inputs: Inputs) -> Iterator[Figure]:
    """Loading one training sample. It takes the largest scans, since some sets come cut to the camera's view."""
    sizes = _scan_sizes(inputs)
    largest = max(sizes)
    positions = [position for position, size in enumerate(sizes) if size > 0.8 * largest][:_SAMPLES]

    def load_each() -> None:
        for position in positions:
            inputs.batch(position)

    times = time_alone(load_each, 4 * inputs.rounds)
    scans = len(positions)
    mean_points = sum(sizes[position] for position in positions) // (_BYTES_PER_POINT * scans)
    detail = f"{scans} scans of {mean_points:,} points, from the file through ground-truth sampling to a batch"
    yield Figure("A training sample", times.scaled(1 / scans), "ms", detail, at_most=8)


def _scan_sizes(inputs: Inputs) -> list[int]:
    """The bytes of the scan's file, for each position of the first epoch."""
    source = inputs.samples.source
    size_by_frame = {frame: Path(source.location(index)).stat().st_size for index, frame in enumerate(source.frame_ids)}
    whole_epoch = Request(0, range(len(inputs.samples)))
    return [size_by_frame[frame] for frame in inputs.samples.frames(whole_epoch)]


def step(inputs: Inputs) -> Iterator[Figure]:
    """A guarded training step, beside the time that its convolutions would take at the machine's limit."""
    model: Any = inputs.second()
    settings = parse_settings(OptimizationSettings, inputs.experiment.config["OPTIMIZATION"], "OPTIMIZATION")
    batch = inputs.batch(*range(settings.batch_size_per_gpu))
    optimizer = build_optimizer(model, settings)
    guarded_step = GuardedStep(model, optimizer, max_grad_norm=settings.grad_norm_clip)

    # The 2D backbone skips the empty parts of the map. With a hook on it, every layer sees the whole map.
    actual_operations, predictions = count_operations(model, batch)
    with model.backbone_2d.blocks[0].register_forward_hook(lambda *_: None):
        nominal_operations, _ = count_operations(model, batch)

    def losses_and_optimizer() -> None:
        leaves = [tensor.detach().requires_grad_() for tensor in predictions]  # backward stops at them
        losses = model.dense_head.losses(type(predictions)(*leaves), batch)
        torch.stack(list(losses.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.grad_norm_clip or 1)
        optimizer.step()

    jobs = {"step": lambda: guarded_step(batch), "rest": losses_and_optimizer}
    with threads(2):
        times, limit = beside_the_limit(jobs, inputs.few_rounds)
    yield _against_arithmetic("A training step, two threads", nominal_operations, times["step"], limit, bar=1.6)
    yield _against_arithmetic("The same, without the work that it skips", actual_operations, times["step"], limit)
    share = (times["rest"] / times["step"]).scaled(100)
    yield Figure("Its targets, losses and optimiser", share, "%", f"{times['rest']} ms", at_most=5)


def _against_arithmetic(
    title: str, forward_operations: int, times: Runs, limit: Runs, bar: float | None = None
) -> Figure:
    operations = 3 * forward_operations  # backward has twice as many
    times_at_the_limit = Runs(operations / 1e6 / rate for rate in limit)
    detail = f"{operations / 1e9:,.0f} GFLOP in {times} ms; the limit is {limit} GFLOP/s"
    return Figure(title, times / times_at_the_limit, "x its arithmetic", detail, at_most=bar)


@torch.no_grad()
def count_operations(model: Any, batch: Batch) -> tuple[int, Any]:
    """Counts the floating-point operations in the convolutions of one forward pass.

    torch counts the dense ones. It cannot see into the CPU's sparse kernel, so that is wrapped in its module, where
    `Operator.kernel` looks it up at each call. Only pairs that exist count there.

    Args:
        model: A detector on the CPU, with a sparse backbone and a dense head.
        batch: Its input.

    Returns:
        The count, and the dense head's predictions.

    Raises:
        SystemExit: If no sparse operation was counted, since the total would then be wrong.
    """
    sparse_operations = 0
    convolve = cpu_kernels.convolve

    def counting_convolve(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
        nonlocal sparse_operations
        pairs = int((table >= 0).sum())
        sparse_operations += 2 * pairs * weight[0].numel()
        return convolve(features, weight, table)

    with mock.patch.object(cpu_kernels, "convolve", counting_convolve), FlopCounterMode(display=False) as dense:
        _, predictions = model.first_stage(batch)
    if sparse_operations == 0:
        raise SystemExit(
            f"error: no sparse operation was counted, because no layer called {cpu_kernels.__name__}.convolve\n"
            "  fix: run on the cpu backend, with PCDET_BACKEND unset"
        )
    return dense.get_total_flops() + sparse_operations, predictions
