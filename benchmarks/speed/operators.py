"""The parts of the sparse backbone, on the active sites of real scans."""

from collections.abc import Callable, Iterator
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
from benchmarks.speed.measure import Figure, Job, alternate, beside_the_limit, check_equal, gigaflops, per_item
from pcdet.models.backbones_3d.voxel_backbone import sparse_shape
from pcdet.ops import Operator, voxelize
from pcdet.ops.convolution import CONVOLVE, WEIGHT_GRADIENT
from pcdet.ops.window import Window
from pcdet.sparse import SparseConvolution
from pcdet.sparse.coordinates import Coordinates


def backbone_windows(backbone: Any) -> list[tuple[Window, bool]]:
    """One for each table that the backbone builds, and whether it is a submanifold's."""
    windows: list[tuple[Window, bool]] = []
    for layer in backbone.modules():
        if not isinstance(layer, SparseConvolution):
            continue
        entry = (layer._window, layer.subm)
        shares_the_last_table = layer.subm and windows[-1:] == [entry]
        if not shares_the_last_table:
            windows.append(entry)
    return windows


def our_tables(coords: Tensor, shape: list[int], windows: list[tuple[Window, bool]]) -> list[Tensor]:
    """The neighbour table for each window, with the sites that the windows before it leave."""
    sites = Coordinates.from_indices(coords, shape, int(coords[-1, 0]) + 1)
    built = []
    for window, submanifold in windows:
        if submanifold:
            neighbours = sites.submanifold(window)
        else:
            sites, neighbours = sites.regular(window)
        built.append(neighbours.table)
    return built


def _their_pair_counts(coords: Tensor, shape: list[int], windows: list[tuple[Window, bool]]) -> list[Tensor]:
    """spconv does the same, and says how many pairs each tap has."""
    counts = []
    for window, submanifold in windows:
        geometry = [list(values) for values in window]
        coords, _, pairs = get_indice_pairs(coords, 1, shape, ConvAlgo.Native, *geometry, [0, 0, 0], submanifold)
        if not submanifold:
            shape = list(window.output_shape(tuple(shape)))
        counts.append(pairs)
    return counts


def _check_pair_counts(coords: Tensor, shape: list[int], windows: list[tuple[Window, bool]]) -> None:
    ours = [(table >= 0).sum(0) for table in our_tables(coords, shape, windows)]
    theirs = _their_pair_counts(coords, shape, windows)
    for position, (window, submanifold) in enumerate(windows):
        if submanifold:  # spconv counts the taps before the centre. The others mirror them.
            ours[position] = ours[position][: window.taps // 2]
            theirs[position] = theirs[position][: window.taps // 2]
    check_equal("the tables' pair counts", ours, theirs)


def tables(inputs: Inputs) -> Iterator[Figure]:
    """Building all of SECOND's neighbour tables, beside spconv."""
    model: Any = inputs.second()
    frames = [inputs.batch(position)["voxel_coords"] for position in range(FRAMES)]
    shape = sparse_shape(model.layout)
    windows = backbone_windows(model.backbone_3d)
    _check_pair_counts(frames[0], shape, windows)

    def for_every_frame(build: Callable[..., object]) -> None:
        for coords in frames:
            build(coords, shape, windows)

    jobs = {"pcdet": partial(for_every_frame, our_tables), "spconv": partial(for_every_frame, _their_pair_counts)}
    times = alternate(jobs, 2 * inputs.rounds)
    speed = times["spconv"] / times["pcdet"]
    yield Figure("SECOND's eight tables, sort included", speed, "x spconv", per_item(times, FRAMES), at_least=2)


def _product_jobs(table: Tensor, channels: int) -> dict[str, Job]:
    """A layer's three products, each checked against the reference in float64."""
    features, gradient = torch.randn(2, len(table), channels)
    weight = torch.randn(table.shape[1], channels, channels)
    calls: dict[str, tuple[Operator[..., Tensor], Tensor, Tensor]] = {
        "forward": (CONVOLVE, features, weight),
        "input gradient": (CONVOLVE, gradient, weight.flip(0).mT),
        "weight gradient": (WEIGHT_GRADIENT, features, gradient),
    }
    jobs: dict[str, Job] = {}
    for direction, (operator, left, right) in calls.items():
        job = partial(operator.kernel("cpu"), left, right, table)
        expected = operator.kernel("torch")(left.double(), right.double(), table)
        check_equal(f"the products ({direction})", [job()], [expected], 1e-5)
        jobs[direction] = job
    return jobs


def products(inputs: Inputs) -> Iterator[Figure]:
    """Only pairs that exist count as work. The tables are those of the stages that have such channels."""
    model: Any = inputs.second()
    built = our_tables(inputs.batch(0)["voxel_coords"], sparse_shape(model.layout), backbone_windows(model.backbone_3d))
    for channels, table in ((64, built[4]), (128, built[6])):
        times, limit = beside_the_limit(_product_jobs(table, channels), 2 * inputs.rounds)
        operations = 2 * int((table >= 0).sum()) * channels**2
        for direction, runs in times.items():
            rate = gigaflops(operations, runs)
            title = f"{len(table):,} rows of {channels} channels, {direction}"
            detail = f"{rate} of {limit} GFLOP/s"
            yield Figure(title, (rate / limit).scaled(100), "% of the limit", detail, at_least=70)


def voxeliser(inputs: Inputs) -> Iterator[Figure]:
    """Hard voxelisation, beside spconv's."""
    layout = inputs.samples.pipeline.layout
    assert layout.voxel_caps
    grid = layout.grid
    max_points, max_voxels = layout.voxel_caps
    scans = [inputs.batch(position)["points"][:, 1:].contiguous() for position in range(4 * FRAMES)]
    peer = Point2VoxelCPU3d(list(grid.voxel_size), list(grid.point_range), 4, max_voxels, max_points)

    def theirs(points: Tensor) -> list[Tensor]:
        """Copied, since its next call overwrites them."""
        results = peer.point_to_voxel(tensorview.from_numpy(points.numpy()))
        return [torch.from_numpy(result.numpy()) for result in results]

    def for_every_scan(voxelise: Callable[[Tensor], object]) -> None:
        for points in scans:
            voxelise(points)

    ours = partial(voxelize, grid=grid, max_points=max_points, max_voxels=max_voxels)
    check_equal("the voxels", ours(scans[0]), theirs(scans[0]))
    jobs = {"pcdet": partial(for_every_scan, ours), "spconv": partial(for_every_scan, theirs)}
    times = alternate(jobs, 2 * inputs.rounds)
    yield Figure("Voxeliser", times["spconv"] / times["pcdet"], "x spconv", per_item(times, len(scans)), at_least=1)
