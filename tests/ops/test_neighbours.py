import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pcdet.ops import ball_query, farthest_points, group_rows
from pcdet.ops.neighbours import voxel_query

pytestmark = pytest.mark.usefixtures("backend")
generators = st.integers(0, 2**31).map(np.random.default_rng)
frame_sizes = st.lists(st.integers(0, 25), min_size=1, max_size=3)


def cloud(rng, sizes):
    return torch.tensor(rng.uniform(-2, 2, (sum(sizes), 3)), dtype=torch.float32), np.cumsum([0, *sizes])


def padded(rows, slots):
    if not rows:
        return [-1] * slots
    return (rows + rows[:1] * slots)[:slots]


@given(generators, frame_sizes, st.integers(1, 12))
def test_farthest_points_equal_a_loop(rng, sizes, count):
    points, starts = cloud(rng, sizes)
    expected = []
    for first, end in itertools.pairwise(starts.tolist()):
        chosen = [first][: end - first]
        while len(chosen) < min(count, end - first):
            chosen.append(max(range(first, end), key=lambda row: (points[chosen] - points[row]).norm(dim=1).min()))
        expected.append(np.resize(chosen or -1, count).tolist())
    assert farthest_points(points, torch.tensor(starts), count).tolist() == expected


@given(generators, frame_sizes, st.integers(0, 4), st.integers(1, 5))
def test_ball_query_equals_a_loop(rng, sizes, queries, slots):
    points, starts = cloud(rng, sizes)
    centres, _ = cloud(rng, [queries * len(sizes)])
    centres = centres.view(len(sizes), queries, 3)
    radius = rng.uniform(0.1, 3)

    def neighbours(centre, first, end):
        return padded([row for row in range(first, end) if (points[row] - centre).norm() < radius], slots)

    expected = []
    for frame_centres, (first, end) in zip(centres, itertools.pairwise(starts), strict=True):
        expected.append([neighbours(centre, first, end) for centre in frame_centres])
    assert ball_query(points, torch.tensor(starts), centres, radius, slots).tolist() == expected


@given(generators, st.integers(0, 60), st.integers(0, 6), st.integers(1, 5))
def test_voxel_query_equals_a_loop(rng, count, queries, slots):
    shape = (3, 5, 4)
    reach = rng.integers(0, 3, 3)
    radius = rng.uniform(0.5, 3)
    keys = np.sort(rng.choice(120, count, replace=False))
    sites = np.column_stack(np.unravel_index(keys, (2, *shape)))
    cells = rng.integers([0, -3, -3, -3], [2, 6, 8, 7], (queries, 4))  # some are outside the grid
    points = sites[:, :0:-1] + 0.5
    centres = cells[:, :0:-1] + rng.random((queries, 3))
    expected = []
    for cell, centre in zip(cells, centres, strict=True):
        near = (abs(sites - cell) <= [0, *reach]).all(1) & (np.linalg.norm(points - centre, axis=1) <= radius)
        expected.append(padded(np.flatnonzero(near).tolist(), slots))
    tensors = map(torch.tensor, (points, cells, centres))
    assert voxel_query(torch.tensor(keys), shape, *tensors, tuple(reach.tolist()), radius, slots).tolist() == expected


@given(generators, st.integers(0, 6), st.integers(0, 5))
def test_grouping_equals_indexing(rng, count, queries):
    features = torch.tensor(rng.normal(size=(count, 3)), requires_grad=True)
    rows = torch.tensor(rng.integers(-1, count, (queries, 4)))
    weights = torch.tensor(rng.normal(size=(queries, 4, 3)))
    got = group_rows(features, rows)
    expected = torch.cat([features, torch.zeros(1, 3)])[rows]
    assert torch.equal(got, expected)
    torch.testing.assert_close(
        torch.autograd.grad(got, features, weights), torch.autograd.grad(expected, features, weights)
    )
