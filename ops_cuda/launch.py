"""How kernels are declared and launched, and how a program finds its share of the work.

Two rules hold for every kernel:

- A count is an argument of type `tl.int64`. Triton would compile separate kernels for an integer that is 1 or a
  multiple of 16. `Kernel` turns that off for counts, so that a new row count never compiles anything.
- Indices start from `program` or `block`, which makes every offset 64-bit. Triton's own indices are 32-bit, and would
  overflow in a tensor of more than 2**31 elements.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
import triton.language as tl

_interpreter_lock = threading.Lock()  # the interpreter patches triton.language while it runs


class Kernel:
    """The decorator for a kernel: `triton.jit`, with the launch rules that all of ours share.

    Attributes:
        name: The function's name.
        jit: Triton's function, which compiles at its first launch.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        counts = [name for name, annotation in function.__annotations__.items() if annotation is tl.int64]
        self.name = function.__name__
        self.jit = triton.jit(function, do_not_specialize=counts)

    def __call__(self, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Launches the kernel, unless the grid is empty.

        Args:
            grid: The number of programs along each of up to three axes.
            *arguments: The kernel's arguments. The first is a tensor, whose device and current stream are used. If it
                is on the CPU, Triton's interpreter must be on.
            **constants: Its `tl.constexpr` arguments, and Triton's options, such as `num_warps`.
        """
        if 0 in grid:
            return
        context: AbstractContextManager[Any] = _interpreter_lock
        if arguments[0].is_cuda:
            context = torch.cuda.device(arguments[0].device)
        with context:
            self.jit[grid](*arguments, **constants)


def blocks(count: int, size: int) -> int:
    """How many blocks of `size` cover `count` items: the quotient, rounded up."""
    return -(-count // size)


@triton.jit
def program(axis: tl.constexpr) -> tl.tensor:
    """This program's int64 number along an axis of the grid: CUDA's `blockIdx`."""
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def block(axis: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """`[SIZE]` int64: this program's indices along an axis of the grid. The last program's may run past the end."""
    return program(axis) * SIZE + tl.arange(0, SIZE)
