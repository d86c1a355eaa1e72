import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pcdet.ops import VoxelGrid, voxelize

pytestmark = pytest.mark.usefixtures("backend")
GRID = VoxelGrid((0, -0.4, -0.3, 0.7, 0.4, 0.1), (0.05, 0.2, 0.1))


@given(st.integers(0, 2**31), st.integers(0, 300), st.integers(1, 4), st.integers(1, 100))
def test_voxels_equal_a_plain_loop(seed, count, max_points, max_voxels):
    rng = np.random.default_rng(seed)
    points = rng.uniform(-0.5, 0.8, (count, 4)).round(2).astype(np.float32)  # many lie on cell borders
    points[rng.random(points.shape) < 0.02] = rng.choice([np.nan, np.inf, -np.inf, 1e30])
    expected = {}
    for point in points[np.isfinite(points).all(1)]:
        cell = np.floor((point[:3] - np.float32(GRID.point_range[:3])) / np.float32(GRID.voxel_size))
        in_grid = (cell >= 0).all() and (cell < GRID.cells).all()
        has_room = tuple(cell) in expected or len(expected) < max_voxels
        if in_grid and has_room:
            expected.setdefault(tuple(cell), []).append(point.tolist())

    voxels = voxelize(torch.from_numpy(points), GRID, max_points, max_voxels)
    assert voxels.coords.tolist() == [list(cell[::-1]) for cell in expected]
    assert voxels.counts.tolist() == [min(len(members), max_points) for members in expected.values()]
    padding = [[0] * 4] * max_points
    assert voxels.points.tolist() == [(members + padding)[:max_points] for members in expected.values()]
