"""How kernels are declared and launched.

A count is an argument of type `tl.int64`, on whose value nothing is specialised, so that a new row count never
compiles anything. Indices start from `program` or `block`, which makes every offset 64-bit.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

_interpreter_lock = threading.Lock()  # it patches triton.language while it runs


class Kernel:
    """Call it with the grid, then the arguments. The first is a tensor, whose device and current stream are used."""

    def __init__(self, function: Callable[..., None]) -> None:
        counts = [name for name, kind in function.__annotations__.items() if kind is tl.int64]
        self.name, self.jit = function.__name__, triton.jit(function, do_not_specialize=counts)

    def __call__(self, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if 0 not in grid:
            with torch.cuda.device(arguments[0].device) if arguments[0].is_cuda else _interpreter_lock:
                self.jit[grid](*arguments, **constants)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


@triton.jit
def program(axis: tl.constexpr) -> tl.tensor:
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def block(axis: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """This program's `SIZE` indices along an axis of the grid."""
    return program(axis) * SIZE + tl.arange(0, SIZE)
