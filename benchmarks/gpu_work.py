"""Counts what a training step would ask of a GPU, with no GPU: launches, stalls, and the useful share of tile work.

    python -m benchmarks.gpu_work --cfg cfgs/kitti_models/second.yaml

The step runs on the tests' simulated device. pcdet's launchers run as usual, but the CPU's kernels supply the values.
One of torch's operators counts as one launch, though a sort or a dense convolution takes several.
"""

import argparse
from collections import Counter
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

import ops_cuda
from harness import accelerator
from ops_cuda import tiles
from ops_cuda.launch import Kernel
from pcdet.cli import arguments
from pcdet.config.settings import parse_settings
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.ops import cpu
from pcdet.training import GuardedStep
from pcdet.training.settings import Optimization


class Counting:
    """A backend that counts the launches of the GPU's, and the multiplications of its convolution."""

    def __init__(self) -> None:
        self.launches, self.useful, self.done = Counter[str](), 0, Counter[str]()

    def __getattr__(self, operator: str) -> Any:
        return partial(self._run, operator)

    def _run(self, operator: str, *inputs: Any) -> Any:
        with mock.patch.object(Kernel, "__call__", lambda kernel, *_, **__: self.launches.update([kernel.name])):
            getattr(ops_cuda, operator)(*inputs)
        with accelerator.unplugged():
            inputs = accelerator.stored(inputs)
            if operator == "convolve":
                self._add_tile_work(*inputs)
            return accelerator.Remote(getattr(cpu, operator)(*inputs))

    def _add_tile_work(self, features: Tensor, weight: Tensor, table: Tensor) -> None:
        """A tile does a tap's work for all its rows if one of them has that neighbour."""
        tile, _ = tiles.choose(tiles.FORWARD, weight.shape[2], features[:0].half())
        present, product = table >= 0, weight[0].numel()
        self.useful += int(present.sum()) * product
        masks = (present << torch.arange(table.shape[1]) % 32).sum(1)
        for name, rows in (("sorted by their taps", present[masks.argsort()]), ("as they come", present)):
            live = functional.pad(rows, (0, 0, 0, -len(rows) % tile.m)).unflatten(0, (-1, tile.m)).any(1)
            self.done[name] += int(live.sum()) * tile.m * product


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_config_arguments(parser)
    experiment = arguments.load_experiment(parser.parse_args())
    settings = parse_settings(Optimization, experiment.config["OPTIMIZATION"], "OPTIMIZATION")
    batch = experiment.samples(training=True).load(Request(0, range(settings.batch_size_per_gpu))).batch or {}
    model, backend = experiment.build_model(), Counting()
    with accelerator.plugged_in(), mock.patch("pcdet.ops.backend._load", return_value=backend):
        optimizer = torch.optim.SGD(model.to(accelerator.DEVICE).parameters(), 1e-6, foreach=True)
        step = GuardedStep(model, optimizer, max_grad_norm=settings.grad_norm_clip)
        for counter in (accelerator.operators, accelerator.host_reads):
            counter.clear()
        step(batch)
    upload = sum(own.nbytes for own in batch.values() if isinstance(own, Tensor)) / 1e6
    print(f"{batch['batch_size']} frames with {len(batch['voxels']):,} voxels, {upload:.1f} MB to upload")
    counts = {"pcdet's launches": backend.launches, "torch's": accelerator.operators, "stalls": accelerator.host_reads}
    for title, own in counts.items():
        print(f"{title}: {own.total()} ({', '.join(f'{count} {name}' for name, count in own.most_common(12))})")
    shares = ", ".join(f"{backend.useful / done:.0%} with the rows {name}" for name, done in backend.done.items())
    print(f"useful tile work: {shares}")


if __name__ == "__main__":
    main()
