"""Each search against loops that follow its definition, on every backend that runs here."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pcdet.ops import farthest_points, use_backend
from pcdet.ops.regions import box_query, first_in_cells, three_nearest

every_backend = pytest.mark.parametrize("backend", ["torch", "cpu"])
sizes = st.lists(st.integers(0, 90), min_size=1, max_size=3)
seeds = st.integers(0, 999)


def scans(sizes, seed):
    """On a lattice, so that faces are touched and distances tie. Some points are hidden."""
    rng = np.random.default_rng(seed)
    points = torch.from_numpy(rng.integers(-8, 9, (sum(sizes), 3)) / 4).float()
    points[::11] = torch.inf
    points[5::23] = torch.nan
    return points, torch.tensor([0, *itertools.accumulate(sizes)]), rng


@every_backend
@settings(max_examples=25)
@given(sizes, seeds, st.integers(0, 4), st.integers(0, 6))
def test_box_query(backend, sizes, seed, count, slots):
    points, starts, rng = scans(sizes, seed)
    boxes = torch.from_numpy(rng.uniform([-1, -1, -1, 0, 0, 0, -4], [1, 1, 1, 5, 3, 3, 4], (len(sizes), count, 7)))
    with use_backend(backend):
        rows, counts = box_query(points, starts, boxes, slots, margin=0.1)
    for frame, number in np.ndindex(len(sizes), count):
        x, y, z, length, width, height, heading = boxes[frame, number].tolist()
        inside = []
        for row in range(starts[frame], starts[frame + 1]):
            px, py, pz = points[row].tolist()
            local = complex(px - x, py - y) * complex(math.cos(heading), -math.sin(heading))
            if abs(local.real) <= length / 2 + 0.1 and abs(local.imag) <= width / 2 + 0.1 and abs(pz - z) <= height / 2:
                inside.append(row)
        assert counts[frame, number] == len(inside)
        assert rows[frame, number].tolist() == (inside + [-1] * slots)[:slots]


@every_backend
@settings(max_examples=25)
@given(sizes, seeds, st.integers(0, 4))
def test_first_in_cells(backend, sizes, seed, count):
    points, starts, rng = scans(sizes, seed)
    centres = torch.from_numpy(rng.integers(-4, 5, (len(sizes), count, 3)) / 4)
    with use_backend(backend):
        rows = first_in_cells(points, starts, centres, 1.5, (3, 2, 4))
    for frame, number in np.ndindex(len(sizes), count):
        firsts = {}
        for row in range(starts[frame], starts[frame + 1]):
            offset = (points[row] - centres[frame, number]).numpy()
            if (abs(offset) <= 1.5).all():
                x, y, z = (offset + 1.5) // [1, 1.5, 0.75]
                firsts.setdefault(min(8 * x + 4 * y + z, 23), row)
        assert rows[frame, number].tolist() == [firsts.get(cell, -1) for cell in range(24)]


@every_backend
@settings(max_examples=25)
@given(sizes, seeds, st.integers(0, 9))
def test_three_nearest(backend, sizes, seed, count):
    points, starts, rng = scans(sizes, seed)
    lists = starts[:-1, None] + torch.arange(max(sizes))
    queries = torch.from_numpy(rng.integers(-4, 5, (count, 3)) / 4)
    frames = torch.from_numpy(rng.integers(0, len(sizes), count))
    with use_backend(backend):
        rows = three_nearest(points, lists.where(lists < starts[1:, None], -1), queries, frames)
    assert rows.shape == (count, 3)
    for query, frame, found in zip(queries, frames, rows.tolist(), strict=True):
        own = [row for row in range(starts[frame], starts[frame + 1]) if points[row].isfinite().all()]
        nearest = sorted(own, key=lambda row, query=query: (points[row] - query).square().sum().item()) or [-1]
        assert found == (nearest + nearest[:1] * 2)[:3]


@every_backend
@pytest.mark.parametrize(("tied", "winner"), [((1, 2), 2), ((3, 5, 6), 6), ((512, 1024), 1024), ((6, 1030, 2054), 6)])
def test_a_tie_in_farthest_point_sampling_goes_to_the_least_row_in_reverse(backend, tied, winner):
    points = torch.zeros(7 + 3000, 3)
    for axis, row in enumerate(tied):
        points[7 + row, axis] = 1
    with use_backend(backend):
        assert farthest_points(points, torch.tensor([0, 7, len(points)]), 2)[1].tolist() == [7, 7 + winner]
