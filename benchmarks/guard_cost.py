"""Times clean training steps with and without the guard.

    python -m benchmarks.guard_cost --cfg cfgs/simulated/second_small.yaml

Two copies of the model take the same batches in turn. The plain step is forward, backward, clipping, the same
optimiser, and one read of the loss. The guarded one also pays for the trainer's seeding, heartbeat, watchdog
and watch for divergence.
"""

import argparse
import copy
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from pcdet.cli import arguments, inputs
from pcdet.config.settings import parse_settings
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.models import Batch, Detector, batch_to_device
from pcdet.runtime.devices import choose_device, describe_device, device_of, seed_everything
from pcdet.training import GuardedStep
from pcdet.training.diagnostics.heartbeat import Heartbeat, Progress
from pcdet.training.guard.divergence import DivergenceWatch
from pcdet.training.optimizers import build_optimizer
from pcdet.training.settings import OptimizationSettings
from pcdet.training.step_schedule import StepSchedule

WARM_UP = 5  # steps that do not count

Step = Callable[[Batch], None]


def plain_step(model: Detector, settings: OptimizationSettings) -> Step:
    """What any training loop does."""
    optimizer = build_optimizer(model, settings)
    device = device_of(model)

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        result, _, _ = model(batch_to_device(batch, device))
        result["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.grad_norm_clip or math.inf)
        optimizer.step()
        result["loss"].item()

    return step


def guarded_step(model: Detector, settings: OptimizationSettings, frames: int, heartbeat: Heartbeat) -> Step:
    """The guarded step, with all that the trainer does around it."""
    guard = GuardedStep(model, build_optimizer(model, settings), max_grad_norm=settings.grad_norm_clip or math.inf)
    divergence = DivergenceWatch(StepSchedule(settings.num_epochs, frames, settings.batch_size_per_gpu))
    step_numbers = itertools.count()

    def step(batch: Batch) -> None:
        for _ in range(2):  # before loading and after
            heartbeat.working_on(Progress(0, 0, [0], batch["frame_id"]))
        seed_everything(0)
        guard(batch)
        divergence.observe(next(step_numbers), guard.last_summary.weight_sizes, guard.last_summary.loss)

    return step


def seconds_for(step: Step, batch: Batch, device: torch.device) -> float:
    """Until the device has finished too."""
    start = time.perf_counter()
    step(batch)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def report(plain: list[float], guarded: list[float], device: torch.device) -> None:
    """Print the guard's cost, from the seconds that each kind of step took on each batch."""
    pairs = list(zip(plain, guarded, strict=True))[WARM_UP:]
    costs = [100 * (after / before - 1) for before, after in pairs]
    low, median, high = statistics.quantiles(costs, n=4)
    print(f"{len(pairs)} steps on {describe_device(device)}; plain: {1000 * statistics.median(plain):.1f} ms")
    print(f"the guard costs {median:+.2f}% (median of pairs; quartiles {low:+.1f}% and {high:+.1f}%)")


def main() -> None:
    """Time both kinds of step on the same batches, and print the difference."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_config_arguments(parser)
    arguments.add_device_argument(parser)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    experiment = inputs.load_experiment(args)
    device = choose_device(args.device)
    settings = parse_settings(OptimizationSettings, experiment.config["OPTIMIZATION"], "OPTIMIZATION")
    dataset = experiment.samples(training=True)
    model = experiment.build_model().to(device)

    with tempfile.TemporaryDirectory() as folder, Heartbeat(Path(folder), 0, hang_timeout=600) as heartbeat:
        guarded = guarded_step(copy.deepcopy(model), settings, len(dataset), heartbeat)
        plain = plain_step(model, settings)
        times: dict[Step, list[float]] = {plain: [], guarded: []}
        order = [plain, guarded]
        for epoch in range(WARM_UP + args.steps):
            batch = dataset.load(Request(epoch, range(settings.batch_size_per_gpu))).batch
            order.reverse()  # whichever goes second finds the batch in the caches
            if batch is None:
                continue
            for step in order:
                times[step].append(seconds_for(step, batch, device))
    report(times[plain], times[guarded], device)


if __name__ == "__main__":
    main()
