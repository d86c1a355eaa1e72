import pytest
import torch

from pcdet.ops.cpu import tables as cpu
from pcdet.ops.reference import tables as reference
from pcdet.ops.window import Window, encode_keys

WINDOWS = [
    Window((3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1)),
    Window((3, 3, 3), (2, 2, 2), (0, 1, 1), (1, 1, 1)),
    Window((2, 1, 4), (1, 3, 3), (4, 2, 5), (1, 1, 2)),
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("shape", [(6, 30, 40), (9, 2**20, 2**20), (3, 2**29, 2**30)])
def test_tables_over_many_tiles_and_in_the_largest_grids(shape, window):
    """The sites lie at both ends of each axis, so that a window that wrapped around would meet them."""
    columns = [torch.randint(-12, 12, (6000,)) % size for size in (2, *shape)]
    keys = encode_keys(*columns, shape).unique()
    out_shape = window.output_shape(shape)
    reached = reference.output_keys(keys, shape, window)
    assert torch.equal(cpu.output_keys(keys, shape, window), reached)
    expected = reference.neighbour_table(keys, shape, reached, out_shape, window)
    for threads in (2, 1):
        torch.set_num_threads(threads)
        assert torch.equal(cpu.neighbour_table(keys, shape, reached, out_shape, window), expected)
