"""A small input for each operator, on which a kernel is compared with its plain-torch twin."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pcdet.ops import reference
from pcdet.ops.window import Window

Arguments = tuple[Any, ...]
_ROWS = 150  # more than one tile, and a whole number of none
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # of the twin's norm
_TF32_TOLERANCE = 4e-3


class Probe(NamedTuple):
    variant: Callable[..., Arguments]  # from a call's arguments: what its kernel is compiled for
    make: Callable[..., Arguments]  # a method of `_Inputs`, which takes a variant
    usual: list[Arguments]  # variants for `pcdet doctor`


class _Inputs:
    """Arguments on the CPU, drawn without touching the global generator."""

    def __init__(self, rows: int) -> None:
        self._rows, self._rng = rows, torch.Generator().manual_seed(0)

    def convolution(self, dtype: torch.dtype, taps: int, c_in: int, c_out: int) -> Arguments:
        return self._values(dtype, self._rows, c_in), self._values(dtype, taps, c_in, c_out), self._table(taps)

    def correlation(self, dtype: torch.dtype, taps: int, c_in: int, c_out: int) -> Arguments:
        return self._values(dtype, self._rows, c_in), self._values(dtype, self._rows, c_out), self._table(taps)

    def pooling(self, dtype: torch.dtype, taps: int, channels: int) -> Arguments:
        return self._values(dtype, self._rows, channels), self._table(taps)

    def unpooling(self, dtype: torch.dtype, taps: int, channels: int) -> Arguments:
        winners = torch.randint(taps, (self._rows, channels), generator=self._rng, dtype=torch.int32)
        return self._values(dtype, self._rows, channels), winners, self._table(taps)

    def sites(self, window: Window) -> Arguments:
        """Half of the keys are beyond 32 bits."""
        shape = tuple(d * (k - 1) + 5 for k, d in zip(window.kernel, window.dilation, strict=True))
        frames = torch.arange(self._rows) % 2 << 30
        keys = frames * math.prod(shape) + torch.randint(math.prod(shape), (self._rows,), generator=self._rng)
        return keys.unique(), shape, window

    def search(self, window: Window) -> Arguments:
        keys, shape, _ = self.sites(window)
        return keys, shape, reference.output_keys(keys, shape, window), window.output_shape(shape), window

    def transposition(self, taps: int) -> Arguments:
        return self._table(taps), self._rows

    def pairs_of_boxes(self) -> Arguments:
        return torch.broadcast_tensors(self._boxes(self._rows)[:, None], self._boxes(7))

    def suppression(self) -> Arguments:
        return self._boxes(self._rows), 0.2

    def points_and_boxes(self) -> Arguments:
        return self._boxes(self._rows)[:, :3], self._boxes(11), 0.01

    def points(self, columns: int, max_points: int) -> Arguments:
        points = torch.randint(-2, 28, (self._rows, columns), generator=self._rng) / 100  # many on cell borders
        return points, torch.zeros(3), torch.tensor([0.05, 0.1, 0.1]), (5, 2, 3), max_points, 20

    def sampling(self) -> Arguments:
        return self._lattice(self._rows), self._starts(), 9

    def balls(self, slots: int) -> Arguments:
        return self._lattice(self._rows), self._starts(), self._lattice(3 * 21).view(3, 21, 3), 0.75, slots

    def windows(self, slots: int) -> Arguments:
        keys, shape, _ = self.sites(_WINDOWS[0][0])
        cells = torch.randint(-2, 9, (self._rows, 4), generator=self._rng)
        cells[:, 0] = cells[:, 0] % 2 << 30
        return keys, shape, self._lattice(len(keys)), cells, self._lattice(self._rows), (1, 1, 2), 1.5, slots

    def grouping(self, dtype: torch.dtype, channels: int) -> Arguments:
        return self._values(dtype, self._rows, channels), self._table(3).flatten()

    def ungrouping(self, dtype: torch.dtype, channels: int) -> Arguments:
        return self._values(dtype, 3 * self._rows, channels), self._table(3).flatten().clamp(max=7), min(9, self._rows)

    def _lattice(self, count: int) -> Tensor:
        """Distances between these are exact, and often equal."""
        return torch.randint(10, (count, 3), generator=self._rng) / 4

    def _starts(self) -> Tensor:
        """The middle frame is empty."""
        return torch.tensor([0, self._rows // 3, self._rows // 3, self._rows])

    def _values(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._rng).to(dtype)

    def _table(self, taps: int) -> Tensor:
        """No tap reads a row twice. Half of the pairs are absent, and in the later rows every other tap."""
        order, chance = torch.rand(2, self._rows, taps, generator=self._rng)
        chance[(self._rows + 1) // 2 :, ::2] = 0
        return order.argsort(0).int().masked_fill(chance < 0.5, -1)

    def _boxes(self, count: int) -> Tensor:
        spans, least = torch.tensor([[12, 12, 2, 4, 2, 2, 7], [0, 0, 0, 1, 1, 1, 0]])
        return torch.rand(count, 7, generator=self._rng) * spans + least


_PRODUCTS: list[Arguments] = [(dtype, 27, 32, 64) for dtype in _TOLERANCE]
_POOLS: list[Arguments] = [(torch.float32, 8, 32)]
_GROUPS: list[Arguments] = [(dtype, 35) for dtype in _TOLERANCE]
_WINDOWS: list[Arguments] = [(Window((3,) * 3, (stride,) * 3, (1,) * 3, (1,) * 3),) for stride in (1, 2)]
PROBES = {
    "convolve": Probe(lambda x, w, _: (x.dtype, *w.shape), _Inputs.convolution, _PRODUCTS),
    "weight_gradient": Probe(
        lambda x, g, t: (x.dtype, t.shape[1], x.shape[1], g.shape[1]), _Inputs.correlation, _PRODUCTS
    ),
    "max_pool": Probe(lambda x, t: (x.dtype, t.shape[1], x.shape[1]), _Inputs.pooling, _POOLS),
    "max_pool_gradient": Probe(lambda g, _, t: (g.dtype, t.shape[1], g.shape[1]), _Inputs.unpooling, _POOLS),
    "output_keys": Probe(lambda *arguments: arguments[-1:], _Inputs.sites, _WINDOWS),
    "neighbour_table": Probe(lambda *arguments: arguments[-1:], _Inputs.search, _WINDOWS),
    "transpose_table": Probe(lambda t, _: (t.shape[1],), _Inputs.transposition, [(27,)]),
    "intersection_area": Probe(lambda *_: (), _Inputs.pairs_of_boxes, [()]),
    "nms_sorted": Probe(lambda *_: (), _Inputs.suppression, [()]),
    "points_in_boxes": Probe(lambda *_: (), _Inputs.points_and_boxes, [()]),
    "voxelize": Probe(lambda points, *more: (points.shape[1], more[3]), _Inputs.points, [(4, 5)]),
    "farthest_points": Probe(lambda *_: (), _Inputs.sampling, [()]),
    "ball_query": Probe(lambda *arguments: arguments[-1:], _Inputs.balls, [(4,)]),
    "voxel_query": Probe(lambda *arguments: arguments[-1:], _Inputs.windows, [(4,)]),
    "gather_rows": Probe(lambda x, _: (x.dtype, x.shape[1]), _Inputs.grouping, _GROUPS),
    "sum_rows": Probe(lambda x, *_: (x.dtype, x.shape[1]), _Inputs.ungrouping, _GROUPS),
}


def make_arguments(operator: str, variant: Arguments, rows: int = _ROWS) -> Arguments:
    """The same every time."""
    with torch.device("cpu"):
        return PROBES[operator].make(_Inputs(rows), *variant)


def moved(arguments: Arguments, device: torch.device) -> Arguments:
    return tuple(value.to(device) if isinstance(value, Tensor) else value for value in arguments)


@torch.no_grad()
def compare_with_reference(
    operator: str, kernel: Callable[..., Any], arguments: Arguments, device: torch.device
) -> str | None:
    """How `kernel` on `device` differs from the twin on the CPU, if it does."""
    with torch.autocast("cpu", enabled=False):
        expected, results = getattr(reference, operator)(*arguments), kernel(*moved(arguments, device))
    tf32 = operator in ("convolve", "weight_gradient") and torch.backends.cuda.matmul.fp32_precision == "tf32"
    for got, wanted in zip(
        *((side,) if isinstance(side, Tensor) else side for side in (results, expected)), strict=True
    ):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"it gave {got.dtype} {list(got.shape)}, and its twin {wanted.dtype} {list(wanted.shape)}"
        if not wanted.is_floating_point():
            if wrong := int((got.cpu() != wanted).sum()):
                return f"{wrong} of {wanted.numel()} values differ from its twin's"
        else:
            error, norm = (got.cpu().double() - wanted.double()).norm(), wanted.double().norm()
            if not error <= max(_TOLERANCE[wanted.dtype], _TF32_TOLERANCE * tf32) * norm:
                return f"it differs from its twin by {error / norm:.1e} of the norm"
    return None
