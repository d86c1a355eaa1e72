"""Sparse convolution at the speed of a dense matrix product.

numba's vectoriser keeps accumulators in memory, so the innermost block is emitted as explicit LLVM vectors
that stay in registers. Rows are taken in tiles that fit the cache; within a tile, the pairs of each tap are
compacted, so no work is spent on absent neighbours. The bits do not depend on the number of threads.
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

from pcdet.ops.cpu.jit import kernel
from pcdet.ops.cpu.memory import empty_rows
from pcdet.ops.cpu.threads import in_pieces
from pcdet.structures.geometry import Array


def _vector_unit() -> tuple[int, int]:
    """(bytes per vector, vector registers) of the CPU that numba compiles for. Its cache is keyed likewise."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    if "+avx512f" in features.split(","):
        return 64, 32
    if "+avx" in features.split(","):
        return 32, 16
    return 16, 32 if triple.startswith(("aarch64", "arm64")) else 16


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
    x, w = _operand(features, 1), _operand(weight, _lanes(features))
    output = empty_rows(len(table), weight.shape[2], x.dtype)
    arguments = x.numpy(), w.numpy(), table.contiguous().numpy(), output.numpy()
    in_pieces(_convolve, len(table), _TILE, *arguments)
    return output.to(features.dtype)


def weight_gradient(features: Tensor, gradient: Tensor, table: Tensor) -> Tensor:
    x, g, (rows, taps) = _operand(features, _FEWER_ROWS), _operand(gradient, _lanes(features)), table.shape
    parts = min(1 << (rows // _PART).bit_length(), _MAX_PARTS)  # a power of two shares out evenly among threads
    partial = x.new_empty(parts, taps, x.shape[1], g.shape[1])
    groups = min(taps, -(-partial[0].nbytes // _TASK_BYTES))
    in_pieces(
        _weight_gradient, parts * groups, 1, groups, x.numpy(), g.numpy(), table.contiguous().numpy(), partial.numpy()
    )
    return partial.sum(0)[:, : features.shape[1], : gradient.shape[1]].to(features.dtype)


def _lanes(features: Tensor) -> int:
    return VECTOR_BYTES // max(4, features.element_size())


def _operand(values: Tensor, multiple: int) -> Tensor:
    """Contiguous, in float32 or better, with the last axis zero-padded to a multiple."""
    values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    missing = -values.shape[-1] % multiple
    return (torch.nn.functional.pad(values, (0, missing)) if missing else values).contiguous()


class _Block:
    """Emits `out[row, :] += sum over steps of scalar(step, row) * vectors(step)` with the sums in registers."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.arguments = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]
        dtype = signature.args[1].dtype
        self.width = signature.args[0].literal_value
        self.vector = ir.VectorType(context.get_value_type(dtype), VECTOR_BYTES * 8 // dtype.bitwidth)

    def at(self, pointer: Any, *offsets: Any) -> Any:
        for offset in offsets:
            pointer = self.builder.gep(pointer, [ir.IntType(64)(offset) if isinstance(offset, int) else offset])
        return pointer

    def load(self, pointer: Any, *offsets: Any) -> Any:
        return self.builder.load(self.at(pointer, *offsets))

    def _vectors(self, pointer: Any) -> list[Any]:
        starts = [self.at(pointer, i * self.vector.count) for i in range(self.width)]
        return [self.builder.bitcast(start, self.vector.as_pointer()) for start in starts]

    def _broadcast(self, scalar: Any) -> Any:
        first = self.builder.insert_element(self.vector(None), scalar, ir.IntType(32)(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), self.vector.count)(None))

    def accumulate(self, rows: list[Any], steps: Any, operands: Callable[[Any], tuple[list[Any], Any]]) -> None:
        """`rows` point at the outputs. `operands(step)` points at a scalar per row, and at the vectors."""
        b, fused = self.builder, ("contract",)
        outputs = [self._vectors(row) for row in rows]
        sums = [[cgutils.alloca_once_value(b, self.vector(None)) for _ in row] for row in outputs]
        with cgutils.for_range(b, steps) as loop:
            scalars, start = operands(loop.index)
            vectors = [b.load(pointer, align=4) for pointer in self._vectors(start)]
            for scalar, row in zip(scalars, sums, strict=True):
                value = self._broadcast(b.load(scalar))
                for vector, total in zip(vectors, row, strict=True):
                    b.store(b.fadd(b.load(total), b.fmul(value, vector, flags=fused), flags=fused), total)
        for pointers, row in zip(outputs, sums, strict=True):
            for pointer, total in zip(pointers, row, strict=True):
                b.store(b.fadd(b.load(pointer, align=4), b.load(total)), pointer, align=4)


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
    """y[targets[i] + column :] += x[sources[i] :] @ w[:, column:], for `_ROWS` values of i from `first`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        block = _Block(context, builder, signature, arguments)
        _, x, w, y, sources, targets, first, column, c_in, c_out = block.arguments
        inputs = [block.at(x, block.load(sources, first, i)) for i in range(_ROWS)]
        block.accumulate(
            [block.at(y, block.load(targets, first, i), column) for i in range(_ROWS)],
            c_in,
            lambda step: ([block.at(row, step) for row in inputs], block.at(w, builder.mul(step, c_out), column)),
        )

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
    """w[channel : channel + rows, column:] += sum over pairs of outer(x[source + channel :], g[target + column :])."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        block = _Block(context, builder, signature, arguments)
        _, x, g, w, sources, targets, pairs, channel, column, rows, c_out = block.arguments

        def emit(count: int) -> None:
            def operands(pair: Any) -> tuple[list[Any], Any]:
                source, target = block.at(x, channel, block.load(sources, pair)), block.load(targets, pair)
                return [block.at(source, i) for i in range(count)], block.at(g, target, column)

            channels = [builder.add(channel, channel.type(i)) for i in range(count)]
            block.accumulate([block.at(w, builder.mul(i, c_out), column) for i in channels], pairs, operands)

        with builder.if_else(builder.icmp_signed("==", rows, rows.type(_ROWS))) as branches:
            for branch, count in zip(branches, (_ROWS, _FEWER_ROWS), strict=True):
                with branch:
                    emit(count)

    return types.void(width, x, g, w, sources, targets, *[types.int64] * 5), generate


@kernel
def _compact(table: Array, tap: int, c_in: int, c_out: int, sources: Array, targets: Array) -> int:
    """List the flat offsets of one tap's pairs, without a branch, and count them."""
    count = 0
    for row in range(len(table)):
        sources[count], targets[count] = np.int64(table[row, tap]) * c_in, row * c_out
        count += table[row, tap] >= 0
    return count


@kernel
def _convolve(first_row: int, last_row: int, x: Array, w: Array, table: Array, output: Array) -> None:
    taps, c_in, c_out = w.shape
    lanes = VECTOR_BYTES // x.itemsize
    sources, targets = np.empty(_TILE + _ROWS, np.int64), np.empty(_TILE + _ROWS, np.int64)
    memory = np.empty((_TILE + 1) * c_out + lanes, x.dtype)
    y = memory[-np.int64(memory.ctypes.data) % VECTOR_BYTES // x.itemsize :]  # aligned to whole vectors
    for start in range(first_row, last_row, _TILE):
        tile = table[start : start + _TILE]
        y[:] = 0
        for tap in range(taps):
            count, matrix = _compact(tile, tap, c_in, c_out, sources, targets), w[tap]
            for i in range(count, count + _ROWS):  # a spare row absorbs the rest of the last block
                sources[i], targets[i] = 0, _TILE * c_out
            column = 0
            while column < c_out:
                vectors = (c_out - column) // lanes
                for first in range(0, count, _ROWS):
                    if vectors >= _WIDEST:
                        _forward_block(_WIDEST, x, matrix, y, sources, targets, first, column, c_in, c_out)
                    elif vectors >= 2:
                        _forward_block(2, x, matrix, y, sources, targets, first, column, c_in, c_out)
                    else:
                        _forward_block(1, x, matrix, y, sources, targets, first, column, c_in, c_out)
                column += lanes * (_WIDEST if vectors >= _WIDEST else min(vectors, 2))
        for row in range(len(tile)):
            sums, result = y[row * c_out :], output[start + row]
            for channel in range(len(result)):
                result[channel] = sums[channel]


@kernel
def _weight_gradient(
    first_task: int, last_task: int, groups: int, x: Array, gradient: Array, table: Array, partial: Array
) -> None:
    """A task sums one group of taps over one part of the rows."""
    (parts, taps, _, c_out), c_in = partial.shape, x.shape[1]
    sources, targets = np.empty(_TILE, np.int64), np.empty(_TILE, np.int64)
    for task in range(first_task, last_task):
        part, group = divmod(task, groups)
        first_tap, last_tap = taps * group // groups, taps * (group + 1) // groups
        first_row, last_row = len(table) * part // parts, len(table) * (part + 1) // parts
        partial[part, first_tap:last_tap] = 0
        for start in range(first_row, last_row, _TILE):
            tile, g = table[start : min(start + _TILE, last_row)], gradient[start:]
            for tap in range(first_tap, last_tap):
                count = _compact(tile, tap, c_in, c_out, sources, targets)
                runs = -(-count // _RUN)
                for run in range(runs):
                    first, last = count * run // runs, count * (run + 1) // runs
                    _add_outer_products(x, g, partial[part, tap], sources[first:last], targets[first:last])


@kernel
def _add_outer_products(x: Array, g: Array, w: Array, sources: Array, targets: Array) -> None:
    lanes, pairs, c_in, c_out, column = VECTOR_BYTES // x.itemsize, len(sources), x.shape[1], g.shape[1], 0
    while column < c_out:
        vectors, channel = (c_out - column) // lanes, 0
        while channel < c_in:
            rows = _FEWER_ROWS if (c_in - channel) % _ROWS else _ROWS
            if vectors >= _WIDEST:
                _gradient_block(_WIDEST, x, g, w, sources, targets, pairs, channel, column, rows, c_out)
            elif vectors >= 2:
                _gradient_block(2, x, g, w, sources, targets, pairs, channel, column, rows, c_out)
            else:
                _gradient_block(1, x, g, w, sources, targets, pairs, channel, column, rows, c_out)
            channel += rows
        column += lanes * (_WIDEST if vectors >= _WIDEST else min(vectors, 2))
