"""The parts of the sparse backbone, on the active sites of real scans."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from cumm import tensorview
from spconv.core import ConvAlgo
from spconv.pytorch.ops import get_indice_pairs
from spconv.utils import Point2VoxelCPU3d
from torch import Tensor

from benchmarks.speed.backbones import FRAMES
from benchmarks.speed.inputs import Inputs
from benchmarks.speed.measure import Figure, Job, Runs, alternate, beside_the_limit, check_equal, per_item
from pcdet.models.backbones_3d.voxel_backbone import sparse_shape
from pcdet.ops import cpu, reference, voxelize
from pcdet.ops.window import Window
from pcdet.sparse import SparseConvolution
from pcdet.sparse.coordinates import Coordinates


def backbone_windows(backbone: Any) -> list[tuple[Window, bool]]:
    """One for each table that the backbone builds, and whether it is a submanifold's."""
    windows = [(layer._window, layer.subm) for layer in backbone.modules() if isinstance(layer, SparseConvolution)]
    return [own for own, before in zip(windows, [None, *windows], strict=False) if own != before or not own[1]]


def our_tables(coords: Tensor, shape: list[int], windows: list[tuple[Window, bool]]) -> list[Tensor]:
    sites, tables = Coordinates.from_indices(coords, shape, int(coords[-1, 0]) + 1), []
    for window, submanifold in windows:
        sites, neighbours = (sites, sites.submanifold(window)) if submanifold else sites.regular(window)
        tables.append(neighbours.table)
    return tables


def _their_pair_counts(coords: Tensor, shape: list[int], windows: list[tuple[Window, bool]]) -> list[Tensor]:
    counts = []
    for window, submanifold in windows:
        geometry = [list(own) for own in window]
        coords, _, pairs = get_indice_pairs(coords, 1, shape, ConvAlgo.Native, *geometry, [0, 0, 0], submanifold)
        shape = shape if submanifold else list(window.output_shape(tuple(shape)))
        counts.append(pairs)
    return counts


def tables(inputs: Inputs) -> Iterator[Figure]:
    model: Any = inputs.second()
    frames = [inputs.batch(position)["voxel_coords"] for position in range(FRAMES)]
    geometry = sparse_shape(model.layout), backbone_windows(model.backbone_3d)
    # Of a submanifold's taps, spconv counts those before the centre. The others mirror them.
    counted = [window.taps // 2 if submanifold else window.taps for window, submanifold in geometry[1]]
    ours = [(table >= 0).sum(0)[:taps] for table, taps in zip(our_tables(frames[0], *geometry), counted, strict=True)]
    theirs = [own[:taps] for own, taps in zip(_their_pair_counts(frames[0], *geometry), counted, strict=True)]
    check_equal("the tables' pair counts", ours, theirs)
    jobs = {
        "pcdet": lambda: [our_tables(coords, *geometry) and None for coords in frames],
        "spconv": lambda: [_their_pair_counts(coords, *geometry) for coords in frames],
    }
    times = alternate(jobs, 2 * inputs.rounds)
    speed, detail = times["spconv"] / times["pcdet"], per_item(times, FRAMES)
    yield Figure("SECOND's eight tables, sort included", speed, "x spconv", detail, at_least=2)


def products(inputs: Inputs) -> Iterator[Figure]:
    """Only pairs that exist count as work. The tables are those of the stages that have such channels."""
    model: Any = inputs.second()
    built = our_tables(inputs.batch(0)["voxel_coords"], sparse_shape(model.layout), backbone_windows(model.backbone_3d))
    for channels, table in ((64, built[4]), (128, built[6])):
        x, gradient = torch.randn(2, len(table), channels)
        weight = torch.randn(table.shape[1], channels, channels)
        operands = {
            "forward": ("convolve", x, weight),
            "input gradient": ("convolve", gradient, weight.flip(0).mT),
            "weight gradient": ("weight_gradient", x, gradient),
        }
        jobs: dict[str, Job] = {}
        for direction, (operator, a, b) in operands.items():
            jobs[direction] = partial(getattr(cpu, operator), a, b, table)
            expected = getattr(reference, operator)(a.double(), b.double(), table)
            check_equal(f"the products ({direction})", [getattr(cpu, operator)(a, b, table)], [expected], 1e-5)
        times, limit = beside_the_limit(jobs, 2 * inputs.rounds)
        operations = 2 * int((table >= 0).sum()) * channels**2
        for direction, runs in times.items():
            rate = Runs(operations / 1e6 / own for own in runs)
            title, detail = f"{len(table):,} rows of {channels} channels, {direction}", f"{rate} of {limit} GFLOP/s"
            yield Figure(title, (rate / limit).scaled(100), "% of the limit", detail, at_least=70)


def voxeliser(inputs: Inputs) -> Iterator[Figure]:
    layout = inputs.samples.pipeline.layout
    assert layout.voxel_caps
    grid, (max_points, max_voxels) = layout.grid, layout.voxel_caps
    scans = [inputs.batch(position)["points"][:, 1:].contiguous() for position in range(4 * FRAMES)]
    peer = Point2VoxelCPU3d(list(grid.voxel_size), list(grid.point_range), 4, max_voxels, max_points)

    def theirs(points: Tensor) -> list[Tensor]:
        """Copied, since its next call overwrites them."""
        return [torch.from_numpy(own.numpy()) for own in peer.point_to_voxel(tensorview.from_numpy(points.numpy()))]

    ours = partial(voxelize, grid=grid, max_points=max_points, max_voxels=max_voxels)
    check_equal("the voxels", ours(scans[0]), theirs(scans[0]))
    jobs = {"pcdet": lambda: all(map(ours, scans)), "spconv": lambda: all(map(theirs, scans))}
    times = alternate(jobs, 2 * inputs.rounds)
    yield Figure("Voxeliser", times["spconv"] / times["pcdet"], "x spconv", per_item(times, len(scans)), at_least=1)
