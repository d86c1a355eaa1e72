"""Neighbour tables: which input row each tap of each output row reads. `window` explains keys, taps and tables.

A table holds all the geometry of a sparse layer (spconv calls it the indice pairs, or rulebook). It is built once for a
set of sites, and is then shared by the layers with that window, forward and backward.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.probe import Arguments, Probe, ProbeInputs
from pcdet.ops.reference import tables as reference
from pcdet.ops.window import Shape, Window


class Neighbours:
    """A neighbour table, with what backward needs to know about it. No tap reads one input row twice.

    Attributes:
        table: int32 `[output row, tap] -> input row or -1`.
        input_rows: How many rows the input has.
        symmetric: Whether the table of the opposite direction is this one with its taps reversed, as it is for a
            submanifold convolution with an odd kernel.
    """

    def __init__(self, table: Tensor, input_rows: int, symmetric: bool = False) -> None:
        self.table = table
        self.input_rows = input_rows
        self.symmetric = symmetric

    @cached_property
    def transposed(self) -> "Neighbours":
        """The same pairs from the input's side: `[input row, tap] -> output row`."""
        return Neighbours(TRANSPOSE_TABLE(self.table, self.input_rows), self.table.shape[0])


def output_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    """The sorted keys of all outputs that read at least one of the sorted input `keys`. It costs one host read."""
    return OUTPUT_KEYS(keys, shape, window)


def covered_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    """The sorted keys of all cells of `window.input_shape(shape)` that the outputs `keys` read. One host read."""
    return reference.distinct_keys(reference.keys_under_taps(keys, shape, window.input_shape(shape), window))


def neighbour_table(keys: Tensor, shape: Shape, out_keys: Tensor, out_shape: Shape, window: Window) -> Tensor:
    """The table `[outputs, taps]` between two sets of sorted, unique keys, each with the shape of its grid."""
    return NEIGHBOUR_TABLE(keys, shape, out_keys, out_shape, window)


def probe_sites(inputs: ProbeInputs, window: Window) -> tuple[Tensor, Shape]:
    """Keys in a grid that is a little larger than the window, and that grid. Half of them are beyond 32 bits."""
    shape = tuple(dilation * (kernel - 1) + 5 for kernel, dilation in zip(window.kernel, window.dilation, strict=True))
    cells = math.prod(shape)
    frames = (torch.arange(inputs.rows) % 2) << 30
    keys = frames * cells + inputs.integers(0, cells, inputs.rows)
    return keys.unique(), shape


def _probe_output_keys(inputs: ProbeInputs, window: Window) -> Arguments:
    keys, shape = probe_sites(inputs, window)
    return keys, shape, window


def _probe_neighbour_table(inputs: ProbeInputs, window: Window) -> Arguments:
    keys, shape = probe_sites(inputs, window)
    return keys, shape, reference.output_keys(keys, shape, window), window.output_shape(shape), window


def _probe_transpose_table(inputs: ProbeInputs, taps: int) -> Arguments:
    return inputs.table(taps), inputs.rows


def _fake_output_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    return keys.new_empty(torch.library.get_ctx().new_dynamic_size())


def _fake_neighbour_table(keys: Tensor, shape: Shape, out_keys: Tensor, out_shape: Shape, window: Window) -> Tensor:
    return keys.new_empty(out_keys.shape[0], window.taps, dtype=torch.int32)


def _fake_transpose_table(table: Tensor, input_rows: int) -> Tensor:
    return table.new_empty(input_rows, table.shape[1])


SUBMANIFOLD_WINDOW = Window(kernel=(3, 3, 3), stride=(1, 1, 1), padding=(1, 1, 1), dilation=(1, 1, 1))
_USUAL_WINDOWS = [(SUBMANIFOLD_WINDOW,), (SUBMANIFOLD_WINDOW._replace(stride=(2, 2, 2)),)]
_KERNELS = {
    "cpu": Implementation("pcdet.ops.cpu.tables", self_check=False),
    "cuda": Implementation("ops_cuda.tables"),
}

OUTPUT_KEYS = Operator(
    reference.output_keys,
    _KERNELS,
    Probe(_probe_output_keys, variant=lambda keys, shape, window: (window,), usual_variants=_USUAL_WINDOWS),
    fake=_fake_output_keys,
)
NEIGHBOUR_TABLE = Operator(
    reference.neighbour_table,
    _KERNELS,
    Probe(
        _probe_neighbour_table,
        variant=lambda keys, shape, out_keys, out_shape, window: (window,),
        usual_variants=_USUAL_WINDOWS,
    ),
    fake=_fake_neighbour_table,
)
TRANSPOSE_TABLE = Operator(
    reference.transpose_table,
    _KERNELS,
    Probe(_probe_transpose_table, variant=lambda table, input_rows: (table.shape[1],), usual_variants=[(27,)]),
    fake=_fake_transpose_table,
)
