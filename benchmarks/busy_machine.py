"""Times training steps on an idle machine and beside busy processes, with each way of running the threads.

    python -m benchmarks.busy_machine --cfg cfgs/simulated/second_small.yaml

OpenMP reads its settings once, so each way has a process of its own. They take turns on the same batches, loading
included. It exits with 1 if a bar is missed.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from pcdet.cli import arguments, inputs
from pcdet.cpus import set_thread_defaults

STEPS_IN_A_ROUND = 4
WAYS = {
    "pcdet": {},
    "one thread": {"OMP_NUM_THREADS": "1"},
    "OpenMP's default": {"GOMP_SPINCOUNT": "300000"},
}
# By the number of busy processes: the way that pcdet's is held against, and how much longer it may take.
BARS = {0: ("OpenMP's default", 1.1), 1: ("one thread", 1.3)}


def serve(args: argparse.Namespace) -> None:
    """Train a round for each line of standard input."""
    set_thread_defaults()  # before torch is imported

    from pcdet.config.settings import parse_settings
    from pcdet.datasets.loading.frame_dataset import Request
    from pcdet.training import GuardedStep
    from pcdet.training.optimizers import build_optimizer
    from pcdet.training.settings import OptimizationSettings

    experiment = inputs.load_experiment(args)
    settings = parse_settings(OptimizationSettings, experiment.config["OPTIMIZATION"], "OPTIMIZATION")
    dataset = experiment.samples(training=True)
    model = experiment.build_model()
    step = GuardedStep(model, build_optimizer(model, settings), max_grad_norm=settings.grad_norm_clip)
    for number, _ in enumerate(sys.stdin):
        for epoch in range(number * STEPS_IN_A_ROUND, (number + 1) * STEPS_IN_A_ROUND):
            request = Request(epoch, range(settings.batch_size_per_gpu))
            step(dataset.load(request).batch)
        print(flush=True)


def train_a_round(process: subprocess.Popen[bytes]) -> None:
    """Ask a process that runs `serve` for a round, and wait for it."""
    assert process.stdin is not None
    assert process.stdout is not None
    process.stdin.write(b"\n")
    if not process.stdout.readline():
        raise SystemExit("a training process has ended")


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """Keep this many cores busy for the length of the block."""
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        time.sleep(0.5)
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def compare(rounds: int) -> bool:
    """Print the figures, and say whether all bars are met."""
    from benchmarks.speed.measure import Figure, alternate, per_item

    command = [sys.executable, "-m", "benchmarks.busy_machine", "--serve", *sys.argv[1:]]
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "MKL_"))}
    figures = []
    with ExitStack() as stack:
        jobs = {}
        for name, variables in WAYS.items():
            process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=plain | variables)
            jobs[name] = partial(train_a_round, stack.enter_context(process))
        for busy in range(3):
            with busy_processes(busy):
                times = alternate(jobs, rounds)
            peer, bar = BARS.get(busy, ("one thread", None))
            ratio = times["pcdet"] / times[peer]
            detail = per_item(times, STEPS_IN_A_ROUND)
            figures.append(Figure(f"Beside {busy} busy processes", ratio, f"x {peer}", detail, at_most=bar))
            print(figures[-1], flush=True)
    return all(figure.met for figure in figures)


def main() -> int:
    """Compare the ways and return the exit status, or with `--serve` be one of them."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_config_arguments(parser)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args)
        return 0
    if not compare(args.rounds):
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
