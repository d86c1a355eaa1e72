"""Sparse convolution at the speed of a dense matrix product.

It is built like a BLAS library's, from the inside out:

1. A *microkernel* multiplies a block of a few rows by a few vectors of columns, with all its sums in registers. numba's
   vectoriser would keep them in memory, so the block is emitted as explicit LLVM vectors. It reads its rows through
   lists of offsets, so nothing is gathered into a buffer first.
2. Output rows are taken in *tiles* whose sums fit the cache. Within a tile, the pairs of each tap are compacted into
   those lists, so no work is spent on absent neighbours.
3. Threads share out the tiles. Every sum has a fixed order, so the bits do not depend on the number of threads.

The microkernels stay in this file, because numba's cache would not notice a change to them in another.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from torch import Tensor

from pcdet.jit import kernel
from pcdet.ops.cpu.memory import empty_rows, widened
from pcdet.ops.cpu.threads import ceil_div, in_pieces
from pcdet.structures.geometry import Array


def _vector_unit() -> tuple[int, int]:
    """(bytes per vector, vector registers) of the CPU that numba compiles for. Its cache is keyed likewise."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    if "+avx512f" in features.split(","):
        return 64, 32
    if "+avx" in features.split(","):
        return 32, 16
    if triple.startswith(("aarch64", "arm64")):
        return 16, 32
    return 16, 16


VECTOR_BYTES, _REGISTERS = _vector_unit()
_WIDEST = _REGISTERS // 8  # vectors per row of a block; the sums take three quarters of the registers
_ROWS = 6  # of a block: pairs in the forward product, and input channels in the weight gradient
_FEWER_ROWS = 4  # of the first blocks of a weight gradient, until `_ROWS` divides the remaining channels
_TILE = 256  # output rows whose sums stay in the cache
_RUN = 64  # pairs of a weight gradient whose operands stay in the nearest cache
_TASK_BYTES = 640 << 10  # of the sums of one task of a weight gradient, which stay in the second cache
_PART = 4096  # rows that are worth sums of their own
_MAX_PARTS = 32


def convolve(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """`[N, in]`, `[taps, in, out]`, `[M, taps]` -> `[M, out]`."""
    x = _operand(features, multiple=1)
    w = _operand(weight, multiple=_lanes(features))
    output = empty_rows(len(table), weight.shape[2], x.dtype)
    in_pieces(_convolve, len(table), _TILE, x.numpy(), w.numpy(), table.contiguous().numpy(), output.numpy())
    return output.to(features.dtype)


def weight_gradient(features: Tensor, gradient: Tensor, table: Tensor) -> Tensor:
    """`[N, in]`, `[M, out]`, `[M, taps]` -> `[taps, in, out]`.

    The rows are cut into parts, each with its own sums, and the taps into groups. How depends on the shapes alone.
    """
    x = _operand(features, multiple=_FEWER_ROWS)
    g = _operand(gradient, multiple=_lanes(features))
    rows, taps = table.shape
    parts = min(1 << (rows // _PART).bit_length(), _MAX_PARTS)  # a power of two shares out evenly among threads
    partial_sums = x.new_empty(parts, taps, x.shape[1], g.shape[1])
    groups = min(taps, ceil_div(partial_sums[0].nbytes, _TASK_BYTES))

    arrays = (x.numpy(), g.numpy(), table.contiguous().numpy(), partial_sums.numpy())
    in_pieces(_weight_gradient, parts * groups, 1, groups, *arrays)
    padded = partial_sums.sum(0)
    return padded[:, : features.shape[1], : gradient.shape[1]].to(features.dtype)


def _lanes(features: Tensor) -> int:
    """How many values a vector holds, once they are widened."""
    return VECTOR_BYTES // max(4, features.element_size())


def _operand(values: Tensor, multiple: int) -> Tensor:
    """Contiguous, in float32 or better, with the last axis zero-padded to a multiple."""
    values = widened(values)
    missing = -values.shape[-1] % multiple
    if missing:
        values = torch.nn.functional.pad(values, (0, missing))
    return values.contiguous()


class _BlockEmitter:
    """Writes the LLVM code of `out[row, :] += sum over steps of scalar(step, row) * vectors(step)`.

    It runs once, while numba compiles. Python's loops over rows and vectors are therefore unrolled in the result.

    Attributes:
        arguments: The intrinsic's, with each array replaced by the pointer to its data.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._builder = builder
        self.arguments = []
        for kind, value in zip(signature.args, arguments, strict=True):
            if isinstance(kind, types.Array):
                value = context.make_array(kind)(context, builder, value).data
            self.arguments.append(value)
        self._width = signature.args[0].literal_value
        dtype = signature.args[1].dtype
        self._vector_type = ir.VectorType(context.get_value_type(dtype), VECTOR_BYTES * 8 // dtype.bitwidth)

    def at(self, pointer: Any, *offsets: Any) -> Any:
        """`pointer + offsets`, which count elements, and are Python's integers or values of the emitted code."""
        for offset in offsets:
            if isinstance(offset, int):
                offset = ir.IntType(64)(offset)
            pointer = self._builder.gep(pointer, [offset])
        return pointer

    def load(self, pointer: Any, *offsets: Any) -> Any:
        """The element at `pointer + offsets`."""
        return self._builder.load(self.at(pointer, *offsets))

    def accumulate(self, rows: list[Any], steps: Any, operands: Callable[[Any], tuple[list[Any], Any]]) -> None:
        """Emits the block.

        Args:
            rows: A pointer to each row of the output.
            steps: How many steps to sum over.
            operands: Gives a step's pointers: one to a scalar for each row, and one to the vectors that all share.
        """
        builder = self._builder
        outputs = [self._vector_pointers(row) for row in rows]
        sums = [self._zero_sums() for _ in rows]

        with cgutils.for_range(builder, steps) as loop:
            scalars, first_vector = operands(loop.index)
            vectors = [builder.load(pointer, align=4) for pointer in self._vector_pointers(first_vector)]
            for scalar, row_sums in zip(scalars, sums, strict=True):
                factor = self._broadcast(builder.load(scalar))
                for vector, total in zip(vectors, row_sums, strict=True):
                    self._multiply_add(total, factor, vector)

        for row_outputs, row_sums in zip(outputs, sums, strict=True):
            for output, total in zip(row_outputs, row_sums, strict=True):
                updated = builder.fadd(builder.load(output, align=4), builder.load(total))
                builder.store(updated, output, align=4)

    def _vector_pointers(self, pointer: Any) -> list[Any]:
        """To each vector of one row of the block."""
        starts = [self.at(pointer, i * self._vector_type.count) for i in range(self._width)]
        return [self._builder.bitcast(start, self._vector_type.as_pointer()) for start in starts]

    def _zero_sums(self) -> list[Any]:
        """Variables for one row of the block. LLVM turns them into registers."""
        return [cgutils.alloca_once_value(self._builder, self._vector_type(None)) for _ in range(self._width)]

    def _broadcast(self, scalar: Any) -> Any:
        """A vector with the scalar in every lane."""
        in_first_lane = self._builder.insert_element(self._vector_type(None), scalar, ir.IntType(32)(0))
        all_from_first_lane = ir.VectorType(ir.IntType(32), self._vector_type.count)(None)
        return self._builder.shuffle_vector(in_first_lane, in_first_lane, all_from_first_lane)

    def _multiply_add(self, total: Any, factor: Any, vector: Any) -> None:
        """`total += factor * vector`, as one fused instruction where the processor has it."""
        may_fuse = ("contract",)
        before = self._builder.load(total)
        product = self._builder.fmul(factor, vector, flags=may_fuse)
        self._builder.store(self._builder.fadd(before, product, flags=may_fuse), total)


@intrinsic(prefer_literal=True)
def _forward_block(
    _: Any,
    width: Any,
    x: Any,
    w: Any,
    y: Any,
    sources: Any,
    targets: Any,
    first: Any,
    column: Any,
    c_in: Any,
    c_out: Any,
) -> Any:
    """y[targets[i] + column :] += x[sources[i] :] @ w[:, column:], for `_ROWS` values of i from `first`.

    The block is `width` vectors wide, which must be a constant. A step is an input channel.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        block = _BlockEmitter(context, builder, signature, arguments)
        _, x, w, y, sources, targets, first, column, c_in, c_out = block.arguments
        input_rows = [block.at(x, block.load(sources, first, i)) for i in range(_ROWS)]
        output_rows = [block.at(y, block.load(targets, first, i), column) for i in range(_ROWS)]

        def operands(channel: Any) -> tuple[list[Any], Any]:
            inputs = [block.at(row, channel) for row in input_rows]
            return inputs, block.at(w, builder.mul(channel, c_out), column)

        block.accumulate(output_rows, c_in, operands)

    return types.void(width, x, w, y, sources, targets, *[types.int64] * 4), generate


@intrinsic(prefer_literal=True)
def _gradient_block(
    _: Any,
    width: Any,
    x: Any,
    g: Any,
    w: Any,
    sources: Any,
    targets: Any,
    pairs: Any,
    channel: Any,
    column: Any,
    rows: Any,
    c_out: Any,
) -> Any:
    """w[channel : channel + rows, column:] += sum over pairs of outer(x[source + channel :], g[target + column :]).

    The block is `width` vectors wide, which must be a constant. `rows` is `_ROWS` or `_FEWER_ROWS`. A step is a pair.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        block = _BlockEmitter(context, builder, signature, arguments)
        _, x, g, w, sources, targets, pairs, channel, column, rows, c_out = block.arguments

        def emit(row_count: int) -> None:
            def operands(pair: Any) -> tuple[list[Any], Any]:
                source = block.at(x, channel, block.load(sources, pair))
                target = block.load(targets, pair)
                return [block.at(source, i) for i in range(row_count)], block.at(g, target, column)

            channels = [builder.add(channel, channel.type(i)) for i in range(row_count)]
            output_rows = [block.at(w, builder.mul(i, c_out), column) for i in channels]
            block.accumulate(output_rows, pairs, operands)

        with builder.if_else(builder.icmp_signed("==", rows, rows.type(_ROWS))) as (if_full, otherwise):
            with if_full:
                emit(_ROWS)
            with otherwise:
                emit(_FEWER_ROWS)

    return types.void(width, x, g, w, sources, targets, *[types.int64] * 5), generate


@kernel
def _block_width(vectors_left: int) -> int:
    """The widest of the three emitted blocks that fits, in vectors."""
    if vectors_left >= _WIDEST:
        return _WIDEST
    return min(vectors_left, 2)


@kernel
def _compact(table: Array, tap: int, c_in: int, c_out: int, sources: Array, targets: Array) -> int:
    """Lists the flat offsets of one tap's pairs, and counts them. An absent one is overwritten, to save a branch."""
    count = 0
    for row in range(len(table)):
        sources[count] = np.int64(table[row, tap]) * c_in
        targets[count] = row * c_out
        count += table[row, tap] >= 0
    return count


@kernel
def _convolve(first_row: int, last_row: int, x: Array, w: Array, table: Array, output: Array) -> None:
    """Sums each tile in a buffer whose rows are whole vectors, and then copies it out."""
    taps, c_in, c_out = w.shape
    lanes = VECTOR_BYTES // x.itemsize
    sources = np.empty(_TILE + _ROWS, np.int64)
    targets = np.empty(_TILE + _ROWS, np.int64)
    memory = np.empty((_TILE + 1) * c_out + lanes, x.dtype)
    bytes_to_alignment = -np.int64(memory.ctypes.data) % VECTOR_BYTES
    y = memory[bytes_to_alignment // x.itemsize :]

    for start in range(first_row, last_row, _TILE):
        tile = table[start : start + _TILE]
        y[:] = 0
        for tap in range(taps):
            count = _compact(tile, tap, c_in, c_out, sources, targets)
            for i in range(count, count + _ROWS):  # a spare row absorbs the rest of the last block
                sources[i] = 0
                targets[i] = _TILE * c_out
            matrix = w[tap]
            column = 0
            while column < c_out:
                width = _block_width((c_out - column) // lanes)
                for first in range(0, count, _ROWS):
                    if width == _WIDEST:
                        _forward_block(_WIDEST, x, matrix, y, sources, targets, first, column, c_in, c_out)
                    elif width == 2:
                        _forward_block(2, x, matrix, y, sources, targets, first, column, c_in, c_out)
                    else:
                        _forward_block(1, x, matrix, y, sources, targets, first, column, c_in, c_out)
                column += lanes * width

        for row in range(len(tile)):
            sums = y[row * c_out :]
            result = output[start + row]
            for channel in range(len(result)):
                result[channel] = sums[channel]


@kernel
def _weight_gradient(
    first_task: int, last_task: int, groups: int, x: Array, gradient: Array, table: Array, partial_sums: Array
) -> None:
    """A task sums one group of taps over one part of the rows."""
    parts, taps, _, c_out = partial_sums.shape
    c_in = x.shape[1]
    sources = np.empty(_TILE, np.int64)
    targets = np.empty(_TILE, np.int64)
    for task in range(first_task, last_task):
        part, group = divmod(task, groups)
        first_tap = taps * group // groups
        last_tap = taps * (group + 1) // groups
        first_row = len(table) * part // parts
        last_row = len(table) * (part + 1) // parts
        partial_sums[part, first_tap:last_tap] = 0

        for start in range(first_row, last_row, _TILE):
            tile = table[start : min(start + _TILE, last_row)]
            g = gradient[start:]
            for tap in range(first_tap, last_tap):
                count = _compact(tile, tap, c_in, c_out, sources, targets)
                runs = -(-count // _RUN)  # of equal length, so that none is very short
                for run in range(runs):
                    first = count * run // runs
                    last = count * (run + 1) // runs
                    _add_outer_products(x, g, partial_sums[part, tap], sources[first:last], targets[first:last])


@kernel
def _add_outer_products(x: Array, g: Array, w: Array, sources: Array, targets: Array) -> None:
    """Adds one run of pairs to one tap's sums `w: [in, out]`, block by block."""
    lanes = VECTOR_BYTES // x.itemsize
    pairs = len(sources)
    c_in = x.shape[1]
    c_out = g.shape[1]
    column = 0
    while column < c_out:
        width = _block_width((c_out - column) // lanes)
        channel = 0
        while channel < c_in:
            rows = _ROWS
            if (c_in - channel) % _ROWS:
                rows = _FEWER_ROWS
            if width == _WIDEST:
                _gradient_block(_WIDEST, x, g, w, sources, targets, pairs, channel, column, rows, c_out)
            elif width == 2:
                _gradient_block(2, x, g, w, sources, targets, pairs, channel, column, rows, c_out)
            else:
                _gradient_block(1, x, g, w, sources, targets, pairs, channel, column, rows, c_out)
            channel += rows
        column += lanes * width
