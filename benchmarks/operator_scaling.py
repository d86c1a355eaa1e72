"""How the time and the memory of operators on points grow with ten times the points, at a fixed number of queries.

    python -m benchmarks.operator_scaling

The points get denser in one scene, which is the harder case. It exits with 1 if a cost grows more than twelvefold.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from pcdet.models.layers.window_sets import Partition
from pcdet.models.point_rows import PointRows
from pcdet.models.roi_heads.part_a2_head import points_by_cell
from pcdet.models.vfe.pillar_groups import sort_into_cells
from pcdet.ops import VoxelGrid, farthest_points
from pcdet.ops.regions import box_query, first_in_cells, three_nearest

_POINTS = 20_000
_QUERIES = 2048
_ROIS = 128
_ROUNDS = 7
_MOST_GROWTH = 12
_GRID = VoxelGrid((0, 0, 0, 80, 80, 4), (0.1, 0.1, 0.1))


def scene(count: int) -> Tensor:
    """`[count, 3]`, spread evenly over the grid."""
    return torch.rand(count, 3, generator=torch.Generator().manual_seed(count)) * torch.tensor(_GRID.extent)


def jobs(count: int) -> dict[str, Callable[[], object]]:
    """Each operator on one frame of `count` points."""
    points = PointRows.of_frames(scene(count)[None])
    xyz, starts = points.xyz, points.starts
    queries = scene(_QUERIES)
    boxes = torch.cat([queries, torch.tensor([4, 2, 1.6, 0.5]).expand(_QUERIES, 4)], dim=1)[None]
    all_rows = torch.arange(count)[None]
    cells = (xyz / 0.1).long()

    def window_sets() -> object:
        partition = Partition(points.frames, cells, (800, 800, 40), (12, 12, 40), (6, 6, 0), set_size=36)
        return partition.sets(int(partition.set_count))

    return {
        "box_query": partial(box_query, xyz, starts, boxes, 512),
        "first_in_cells": partial(first_in_cells, xyz, starts, queries[None], 0.8, (3, 3, 3)),
        "three_nearest": partial(three_nearest, xyz, all_rows, queries, torch.zeros(_QUERIES)),
        "farthest_points": partial(farthest_points, xyz, starts, 512),
        "RoI-aware pooling": lambda: points_by_cell(points, boxes[:, :_ROIS], 12, 127).pool(xyz, "amax"),
        "dynamic voxels": partial(sort_into_cells, points.coords, _GRID, 3),
        "DSVT's sets": window_sets,
    }


def seconds(job: Callable[[], object]) -> float:
    """The processor time of one call."""
    started = time.thread_time()
    job()
    return time.thread_time() - started


def peak_bytes(job: Callable[[], object]) -> int:
    """The most that torch holds during one call, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        job()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return int(changes.cumsum(0).max())


def main() -> int:
    """Prints a line for each operator, and returns the exit status."""
    torch.set_num_threads(1)
    status = 0
    for (name, few), many in zip(jobs(_POINTS).items(), jobs(10 * _POINTS).values(), strict=True):
        few_time, many_time = torch.tensor([[seconds(few), seconds(many)] for _ in range(_ROUNDS)]).amin(0).tolist()
        growths = (many_time / few_time, peak_bytes(many) / peak_bytes(few))
        times = f"{1e3 * few_time:6.1f} -> {1e3 * many_time:6.1f} ms"
        print(f"{name:18} {times}: time x{growths[0]:.1f}, memory x{growths[1]:.1f}")
        if max(growths) > _MOST_GROWTH:
            status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
