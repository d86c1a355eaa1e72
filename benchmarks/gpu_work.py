"""Counts what a training step would ask of a GPU, with no GPU: launches, stalls, and the useful share of tile work.

    python -m benchmarks.gpu_work --cfg cfgs/kitti_models/second.yaml

The step runs on the tests' simulated device. pcdet's launchers run as usual, but the CPU's kernels supply the values.
One of torch's operators counts as one launch, though a sort or a dense convolution takes several.
"""

import argparse
from collections import Counter
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from harness import accelerator
from ops_cuda import tiles
from ops_cuda.launch import Kernel
from pcdet.cli import arguments, inputs
from pcdet.config.settings import parse_settings
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.models.memory_format import place_model
from pcdet.ops import Operator
from pcdet.ops.convolution import CONVOLVE
from pcdet.training import GuardedStep
from pcdet.training.settings import OptimizationSettings


class WorkCounter:
    """Stands in for the operators' dispatch, and counts what their GPU kernels would do.

    Attributes:
        launches: By kernel.
        useful_work: The convolutions' multiplications for pairs that exist.
        tile_work: The multiplications that their tiles do, by the order of the rows.
    """

    def __init__(self) -> None:
        self.launches = Counter[str]()
        self.useful_work = 0
        self.tile_work = Counter[str]()

    def run(self, operator: Operator[..., Any], *inputs: Any) -> Any:
        """Runs the GPU's launcher without its kernels, and takes the values from the CPU."""

        def count_launch(kernel: Kernel, *_: object, **__: object) -> None:
            self.launches[kernel.name] += 1

        with mock.patch.object(Kernel, "__call__", count_launch):
            operator.kernel("cuda")(*inputs)
        with accelerator.unplugged():
            inputs = accelerator.stored(inputs)
            if operator is CONVOLVE:
                self._add_tile_work(*inputs)
            backend = operator.backends_on(accelerator.HOST)[0]
            return accelerator.map_tensors(accelerator.Remote, operator.kernel(backend)(*inputs))

    def _add_tile_work(self, features: Tensor, weight: Tensor, table: Tensor) -> None:
        """A tile visits a tap, and does its work for all its rows, if one of them has that neighbour."""
        tile, _ = tiles.choose(tiles.FORWARD, weight.shape[2], features[:0].half())
        present = table >= 0
        work_per_pair = weight[0].numel()
        self.useful_work += int(present.sum()) * work_per_pair

        masks = (present << (torch.arange(table.shape[1]) % 32)).sum(1)
        orders = {"sorted by their taps": present[masks.argsort()], "as they come": present}
        for order, rows in orders.items():
            in_tiles = functional.pad(rows, (0, 0, 0, -len(rows) % tile.m)).unflatten(0, (-1, tile.m))
            live_taps = int(in_tiles.any(1).sum())
            self.tile_work[order] += live_taps * tile.m * work_per_pair


def print_counts(title: str, counts: Counter[str]) -> None:
    """The total, and its largest parts."""
    parts = ", ".join(f"{count} {name}" for name, count in counts.most_common(12))
    print(f"{title}: {counts.total()} ({parts})")


def main() -> None:
    """Runs one step on the simulated device, and prints its counts."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_config_arguments(parser)
    experiment = inputs.load_experiment(parser.parse_args())
    settings = parse_settings(OptimizationSettings, experiment.config["OPTIMIZATION"], "OPTIMIZATION")
    model = experiment.build_model()
    samples = experiment.samples(training=True).for_model(model)
    batch = samples.load(Request(0, range(settings.batch_size_per_gpu))).batch or {}

    work = WorkCounter()
    with accelerator.plugged_in(), mock.patch.object(Operator, "_run", autospec=True, side_effect=work.run):
        optimizer = torch.optim.SGD(place_model(model, accelerator.DEVICE).parameters(), 1e-6, foreach=True)
        step = GuardedStep(model, optimizer, max_grad_norm=settings.grad_norm_clip)
        accelerator.operators.clear()
        accelerator.stalls.clear()
        step(batch)

    upload = sum(value.nbytes for value in batch.values() if isinstance(value, Tensor)) / 1e6
    print(f"{batch['batch_size']} frames with {len(batch['voxel_coords']):,} voxels, {upload:.1f} MB to upload")
    print_counts("pcdet's launches", work.launches)
    print_counts("torch's", accelerator.operators)
    print_counts("stalls", accelerator.stalls)
    shares = [f"{work.useful_work / done:.0%} with the rows {order}" for order, done in work.tile_work.items()]
    print(f"useful tile work: {', '.join(shares)}")


if __name__ == "__main__":
    main()
