"""What is traced in place of an operator gives what its reference does."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from pcdet.export import operators
from pcdet.ops.reference import boxes, convolution, regions, tables, voxels
from pcdet.ops.window import Window

seeds = st.integers(0, 2**31)


def three(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@pytest.mark.parametrize("most_blocks", [1, 16, 1 << 18])
@given(seeds, three(1, 9), st.builds(Window, three(1, 4), three(1, 3), three(0, 2), three(1, 2)), st.floats(0, 1))
def test_sites_tables_and_products(most_blocks, seed, shape, window, density):
    out_shape = window.output_shape(shape)
    assume(min(out_shape) > 0)
    torch.manual_seed(seed)
    keys = (torch.rand(shape).flatten() < density).nonzero()[:, 0]
    out_keys = tables.output_keys(keys, shape, window)
    assert torch.equal(operators.output_keys(keys, shape, window), out_keys)

    table = tables.neighbour_table(keys, shape, out_keys, out_shape, window)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operators, "_MOST_BLOCKS", most_blocks)
        assert torch.equal(operators.neighbour_table(keys, shape, out_keys, out_shape, window), table)
    assert torch.equal(operators.transpose_table(table, len(keys)), tables.transpose_table(table, len(keys)))
    operands = torch.randn(len(keys), 2).double(), torch.randn(window.taps, 2, 3).double(), table
    torch.testing.assert_close(operators.convolve(*operands), convolution.convolve(*operands))


@given(seeds, st.integers(1, 4), st.integers(1, 40))
def test_voxels(seed, max_points, max_voxels):
    torch.manual_seed(seed)
    arguments = torch.randint(-2, 28, (200, 4)) / 100, torch.zeros(3), torch.tensor([0.05, 0.1, 0.1]), (5, 2, 3)
    found = operators.voxelize(*arguments, max_points, max_voxels)
    assert all(map(torch.equal, found, voxels.voxelize(*arguments, max_points, max_voxels)))


@given(seeds, st.floats(0.01, 0.8))
def test_nms(seed, threshold):
    torch.manual_seed(seed)
    arguments = torch.rand(3, 30, 7) * torch.tensor([8, 8, 1, 4, 2, 1, 7]), torch.tensor([30, 0, 11]), threshold
    assert torch.equal(operators.nms_sorted(*arguments), boxes.nms_sorted(*arguments))


@given(seeds, st.integers(0, 200), st.integers(1, 20))
def test_points_in_regions(seed, count, slots):
    torch.manual_seed(seed)
    headings = 7 * torch.rand(1, 6, 1)
    turned_boxes = torch.cat([torch.randn(1, 6, 3), 2 * torch.rand(1, 6, 3), headings.cos(), headings.sin()], dim=2)
    arguments = torch.randn(count, 3), torch.tensor([0, count]), turned_boxes, slots
    torch.testing.assert_close(operators.box_query(*arguments), regions.box_query(*arguments))
