"""Times clean training steps with and without the guard.

    python -m benchmarks.guard_cost --cfg cfgs/simulated/second_small.yaml

Two copies of the model take the same batches in turn. The plain step is forward, backward, clipping, the same
optimiser, and one read of the loss. The guarded one also pays for the trainer's seeding, note, watchdog
and watch for divergence.
"""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path

import torch

from pcdet.cli import arguments
from pcdet.config.settings import parse_settings
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.models import Batch, batch_to_device
from pcdet.runtime.devices import choose_device, describe_device, seed_everything
from pcdet.training import GuardedStep
from pcdet.training.diagnostics.heartbeat import Heartbeat, Progress
from pcdet.training.guard.divergence import DivergenceWatch
from pcdet.training.optimizers import build_optimizer
from pcdet.training.settings import Optimization
from pcdet.training.step_schedule import StepSchedule

WARM_UP = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_config_arguments(parser)
    arguments.add_device_argument(parser)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    experiment, device = arguments.load_experiment(args), choose_device(args.device)
    settings = parse_settings(Optimization, experiment.config["OPTIMIZATION"], "OPTIMIZATION")
    samples, model = experiment.samples(training=True), experiment.build_model().to(device)
    other = copy.deepcopy(model)
    optimizer, clip = build_optimizer(model, settings), settings.grad_norm_clip or float("inf")
    guard = GuardedStep(other, build_optimizer(other, settings), max_grad_norm=clip)
    divergence = DivergenceWatch(StepSchedule(settings.num_epochs, len(samples), settings.batch_size_per_gpu))

    def plain(batch: Batch) -> None:
        optimizer.zero_grad()
        loss = model(batch_to_device(batch, device))[0]["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        loss.item()

    def guarded(batch: Batch) -> None:
        for _ in range(2):  # before loading and after
            heartbeat.working_on(Progress(0, 0, [0], batch["frame_id"]))
        seed_everything(0)
        guard(batch)
        divergence.observe(len(times[guarded]), guard.readings.weight_sizes, guard.readings.loss)

    times: dict[object, list[float]] = {plain: [], guarded: []}
    with tempfile.TemporaryDirectory() as folder, Heartbeat(Path(folder), 0, hang_timeout=600) as heartbeat:
        for step in range(WARM_UP + args.steps):
            batch = samples.load(Request(step, range(settings.batch_size_per_gpu))).batch
            for function in (plain, guarded)[:: 1 if step % 2 else -1] if batch else ():
                start = time.perf_counter()
                function(batch or {})
                if device.type == "cuda":
                    torch.cuda.synchronize()
                times[function].append(time.perf_counter() - start)

    pairs = list(zip(times[plain], times[guarded], strict=True))[WARM_UP:]
    costs = [100 * (after / before - 1) for before, after in pairs]
    low, median, high = statistics.quantiles(costs, n=4)
    print(f"{len(pairs)} steps on {describe_device(device)}; plain: {1000 * statistics.median(times[plain]):.1f} ms")
    print(f"the guard costs {median:+.2f}% (median of pairs; quartiles {low:+.1f}% and {high:+.1f}%)")


if __name__ == "__main__":
    main()
