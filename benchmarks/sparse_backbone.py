"""Times SECOND's sparse backbone, neighbour tables included, beside spconv's CPU build on real scans.

    python -m benchmarks.sparse_backbone data/kitti/training/velodyne

Both run the same module tree with the same weights, alternately, on one thread: on more, spconv's CPU build
gives wrong values. Scans are cut to a 90 degree wedge, about what KITTI's camera sees.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import spconv.pytorch as spconv
import torch
from torch import Tensor, nn

from benchmarks.spconv_peer import spconv_stages
from pcdet import sparse
from pcdet.io.points import read_scan
from pcdet.models import Layout
from pcdet.models.backbones_3d.voxel_backbone import VoxelBackBone8x, sparse_shape
from pcdet.ops import VoxelGrid, voxelize

GRID = VoxelGrid((0, -40, -3, 70.4, 40, 1), (0.05, 0.05, 0.1))


def load_voxels(path: Path) -> tuple[Tensor, Tensor]:
    points = torch.from_numpy(read_scan(path, 4))
    points = points[points[:, 0] > points[:, 1].abs()]
    voxels = voxelize(points[torch.randperm(len(points))], GRID, max_points=5, max_voxels=16000)
    return voxels.points.sum(1) / voxels.counts[:, None], nn.functional.pad(voxels.coords, (1, 0))


def make_pass(library: Any, network: nn.Module, shape: list[int]) -> Callable[[Tensor, Tensor, bool], Any]:
    def run(features: Tensor, coords: Tensor, backward: bool) -> Any:
        network.zero_grad()
        with torch.set_grad_enabled(backward):
            output = network(library.SparseConvTensor(features, coords, shape, 1))
            if backward:
                output.features.square().sum().backward()
        return output

    return run


def relative_error(values: list[Tensor], expected: list[Tensor]) -> float:
    return max(float((a - b).detach().norm() / b.detach().norm()) for a, b in zip(values, expected, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans", type=Path, help="a folder of KITTI .bin files")
    parser.add_argument("--frames", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    backbone = VoxelBackBone8x(VoxelBackBone8x.Settings(), Layout(("Car",), GRID, channels=4))
    ours = sparse.SparseSequential(*backbone.children())
    theirs = spconv_stages(backbone)
    shape = sparse_shape(backbone.layout)
    passes = {"pcdet": make_pass(sparse, ours, shape), "spconv": make_pass(spconv, theirs, shape)}
    frames = [load_voxels(path) for path in sorted(args.scans.glob("*.bin"))[: args.frames]]
    if not frames:
        raise SystemExit(f"{args.scans} holds no .bin files")

    outputs = [run(*frames[0], True).dense() for run in passes.values()]
    gradients = [[p.grad for p in net.parameters() if p.grad is not None] for net in (ours, theirs)]
    errors = relative_error(outputs[:1], outputs[1:]), relative_error(*gradients)
    print(f"{len(frames)} scans, {statistics.mean(len(f) for f, _ in frames):.0f} voxels on average")
    print(f"difference from spconv: output {errors[0]:.1e}, worst gradient {errors[1]:.1e}")
    if errors[0] > 1e-4 or errors[1] > 2e-2:
        raise SystemExit("the two libraries disagree, so their times are not comparable")

    for title, backward in (("forward", False), ("forward and backward", True)):
        times: dict[str, list[float]] = {name: [] for name in passes}
        for _ in range(args.repeats):
            for name, run in passes.items():
                start = time.perf_counter()
                for frame in frames:
                    run(*frame, backward)
                times[name].append(1000 * (time.perf_counter() - start) / len(frames))
        medians = {name: statistics.median(values) for name, values in times.items()}
        spreads = [f"{name} {medians[name]:.1f} ms ({min(v):.1f}-{max(v):.1f})" for name, v in times.items()]
        print(f"{title}: {', '.join(spreads)}: {medians['spconv'] / medians['pcdet']:.2f} times as fast")


if __name__ == "__main__":
    main()
