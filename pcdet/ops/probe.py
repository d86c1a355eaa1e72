"""Small inputs on which a kernel is compared with its operator's reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[Any, ...]
Variant = tuple[Any, ...]

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # those that the GPU kernels take
PROBE_ROWS = 150  # more than one tile, and a whole number of none

# The error that a result may have, as a share of the norm of the reference's.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_TF32_TOLERANCE = 4e-3


class ProbeInputs:
    """Draws a probe's tensors on the CPU: the same ones every time, and without touching the global generator.

    Args:
        rows: How large to make the input.

    Attributes:
        rows: The number of points, boxes or sites that the probe should have. It is 150 in the self-check. Tests
            also ask for awkward numbers, such as 0 and 1.
        generator: For any draw that the methods do not cover.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Draws features or weights.

        Args:
            dtype: A floating-point type.
            *shape: The size of each axis.

        Returns:
            Standard normal values.
        """
        return torch.randn(shape, generator=self.generator).to(dtype)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """Draws indices or cells.

        Args:
            low: The lowest value.
            high: One more than the highest.
            *shape: The size of each axis.

        Returns:
            Uniform int64 values.
        """
        return torch.randint(low, high, shape, generator=self.generator)

    def points(self, count: int) -> Tensor:
        """Draws points on a lattice, so that distances between them are exact, and often equal.

        Args:
            count: How many.

        Returns:
            `[count, 3]` float32 multiples of 0.25 m, from 0 to 2.25 m.
        """
        return self.integers(0, 10, count, 3) / 4

    def boxes(self, count: int) -> Tensor:
        """Draws boxes of about a car's size, close enough that many overlap.

        Args:
            count: How many.

        Returns:
            `[count, 7]` float32: x, y, z, dx, dy, dz in metres, and the heading in radians.
        """
        spans = torch.tensor([12, 12, 2, 4, 2, 2, 7])
        lowest = torch.tensor([0, 0, 0, 1, 1, 1, 0])
        return torch.rand(count, 7, generator=self.generator) * spans + lowest

    def table(self, taps: int) -> Tensor:
        """Draws a neighbour table, in which no tap reads a row twice.

        Half of the pairs are absent. In the later rows every other tap is absent altogether, so kernels can skip it.

        Args:
            taps: The number of cells in the window.

        Returns:
            `[rows, taps]` int32 input rows, or -1.
        """
        order, chance = torch.rand(2, self.rows, taps, generator=self.generator)
        chance[(self.rows + 1) // 2 :, ::2] = 0
        return order.argsort(0).int().masked_fill(chance < 0.5, -1)


def _one_variant(*_: object) -> Variant:
    return ()


@dataclass(frozen=True)
class Probe:
    """How to make an input for an operator, on which its kernels are compared with its reference.

    A kernel is compiled anew for each type, channel count or window, and each of those *variants* can be wrong in its
    own way. So each is checked, on each device, before its first use.

    Attributes:
        make: Takes a `ProbeInputs` and then a variant's values. Returns a tuple of arguments for the operator.
        variant: Takes a call's arguments. Returns a tuple of the hashable values that a kernel is compiled for. By
            default there is one variant, `()`.
        usual_variants: Those that `pcdet doctor` and the tests check.
        is_matrix_product: Whether a kernel may round float32 to TF32 where torch's setting allows that.
    """

    make: Callable[..., Arguments]
    variant: Callable[..., Variant] = _one_variant
    usual_variants: Sequence[Variant] = ((),)
    is_matrix_product: bool = False

    def arguments(self, variant: Variant = (), rows: int = PROBE_ROWS) -> Arguments:
        """Makes the input for one variant.

        Args:
            variant: The values that `make` takes after its first.
            rows: How large to make it.

        Returns:
            Arguments for the operator, on the CPU. They are the same every time.
        """
        with torch.device("cpu"):
            return self.make(ProbeInputs(rows), *variant)


def arguments_to(device: torch.device, arguments: Arguments) -> Arguments:
    """The same arguments, with the tensors among them on `device`."""
    moved = []
    for value in arguments:
        if isinstance(value, Tensor):
            value = value.to(device)
        moved.append(value)
    return tuple(moved)


def describe_difference(results: object, expected: object, allow_tf32: bool) -> str | None:
    """How a kernel's tensor, or tuple of tensors, differs from the reference's, if it does."""
    for result, wanted in zip(as_tensors(results), as_tensors(expected), strict=True):
        difference = _tensor_difference(result, wanted, allow_tf32)
        if difference:
            return difference
    return None


def as_tensors(results: Any) -> tuple[Tensor, ...]:
    """An operator's results as a tuple, even if there is one."""
    if isinstance(results, Tensor):
        return (results,)
    return tuple(results)


def _tensor_difference(result: Tensor, expected: Tensor, allow_tf32: bool) -> str | None:
    """Integers and masks must be equal. Floating-point values may differ by rounding."""
    if result.shape != expected.shape or result.dtype != expected.dtype:
        return f"it gave {result.dtype} {list(result.shape)}, and the reference {expected.dtype} {list(expected.shape)}"
    result = result.cpu()

    if not expected.is_floating_point():
        wrong = int((result != expected).sum())
        if wrong:
            return f"{wrong} of {expected.numel()} values differ from the reference's"
        return None

    tolerance = _TOLERANCES[expected.dtype]
    if allow_tf32:
        tolerance = max(tolerance, _TF32_TOLERANCE)
    error = (result.double() - expected.double()).norm()
    norm = expected.double().norm()
    if not error <= tolerance * norm:  # a NaN fails too
        return f"it differs from the reference by {error / norm:.1e} of the norm"
    return None
