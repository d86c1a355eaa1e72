"""Sampling points, finding their neighbours, and grouping those: the steps of PointNet++'s set abstraction.

The points `[P, 3]` of a whole batch lie frame after frame, and `starts: [B + 1]` gives each frame's first row. A query
fills a fixed number of slots with int32 rows: the first neighbours, then the first one again, or all -1 if there is
none. Since every shape is known beforehand, nothing here needs a host read.
"""

from typing import Any

import torch
from torch import Tensor

from pcdet.ops.backend import requested_backend, use_backend
from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.derivatives import first_derivative_only
from pcdet.ops.probe import FLOAT_TYPES, Arguments, Probe, ProbeInputs
from pcdet.ops.reference import neighbours as reference
from pcdet.ops.tables import SUBMANIFOLD_WINDOW, probe_sites
from pcdet.ops.window import Shape


def frame_starts(frames: Tensor, batch_size: int) -> Tensor:
    """`starts: [B + 1]`, from each row's frame number `[P]`, which must not fall."""
    numbers = torch.arange(batch_size + 1, device=frames.device)
    if torch.compiler.is_exporting():  # ONNX has no search
        return (frames < numbers[:, None]).sum(1)
    return torch.searchsorted(frames.long().contiguous(), numbers)


def farthest_points(points: Tensor, starts: Tensor, count: int, *, lowest_row_wins: bool = False) -> Tensor:
    """Farthest point sampling: a frame's first point, then always the one farthest from those chosen before.

    Scans in whole millimetres have exact ties. As in OpenPCDet's kernel, the row in the frame wins whose lowest ten
    bits are least when they are reversed, and of several such rows the first.

    Args:
        points: `[P, 3]`, frame after frame.
        starts: `[B + 1]` int64: each frame's first row, and then P.
        count: How many to choose in each frame.
        lowest_row_wins: Whether a tie simply goes to the first row instead.

    Returns:
        `[B, count]` int32 rows of `points`. A frame with too few points repeats them, and one with none gives -1.
    """
    check_starts(starts, points)
    rows = FARTHEST_POINTS(as_positions(points), starts, count, lowest_row_wins)
    frame_sizes = starts.diff().clamp(min=1)
    wrapped = torch.arange(count, device=rows.device) % frame_sizes[:, None]
    return rows.gather(1, wrapped)


def ball_query(points: Tensor, starts: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    """Finds the points of its own frame around each centre: the first ones in row order, and not the nearest.

    Args:
        points: `[P, 3]` in metres, frame after frame.
        starts: `[B + 1]` int64: each frame's first row, and then P.
        centres: `[B, Q, 3]` in metres.
        radius: A neighbour is nearer than this, in metres.
        slots: How many neighbours to give for each centre.

    Returns:
        `[B, Q, slots]` int32 rows of `points`. Spare slots repeat the first neighbour. Without any, all are -1.
    """
    if len(starts) != len(centres) + 1:
        raise ValueError(f"centres of {len(centres)} frames need {len(centres) + 1} starts, not {len(starts)}")
    check_starts(starts, points)
    return BALL_QUERY(as_positions(points), starts, as_positions(centres), radius, slots)


def voxel_query(
    keys: Tensor, shape: Shape, points: Tensor, cells: Tensor, centres: Tensor, reach: Shape, radius: float, slots: int
) -> Tensor:
    """A ball query among the sites of a sparse tensor, which looks only at nearby cells (as in Voxel R-CNN).

    Args:
        keys: `[P]` sorted keys of the sites.
        shape: Their grid, by z, y and x.
        points: `[P, 3]`: where the sites lie, in metres.
        cells: `[Q, 4]`: the frame, z, y and x of each centre's cell, which may be outside the grid.
        centres: `[Q, 3]` in metres.
        reach: How many cells to look to either side, by z, y and x.
        radius: A neighbour is no farther than this, in metres.
        slots: How many neighbours to give for each centre.

    Returns:
        `[Q, slots]` int32 rows of `keys`, in their order, and filled up as by `ball_query`.
    """
    points = as_positions(points)
    cells = cells.long().contiguous()
    centres = as_positions(centres)
    return VOXEL_QUERY(keys, tuple(shape), points, cells, centres, tuple(reach), radius, slots)


def group_rows(features: Tensor, rows: Tensor) -> Tensor:
    """Gathers the features of a query's neighbours. Unlike that of indexing, the gradient is deterministic.

    Args:
        features: `[N, C]`.
        rows: Integers of any shape `[...]`, from -1 to N - 1.

    Returns:
        `[..., C]`, with zeros for -1.

    Raises:
        IndexError: If a row is out of bounds. On a GPU that is a device-side assert, as it is for indexing.
    """
    _check_bounds(((rows >= -1) & (rows < len(features))).all(), f"rows must be from -1 to {len(features) - 1}")
    return group_valid_rows(features, rows)


def group_valid_rows(features: Tensor, rows: Tensor) -> Tensor:
    """`group_rows` without its check, for rows that a query among these very features has given."""
    grouped = _Grouping.apply(features, rows.flatten().int())
    return grouped.view(*rows.shape, features.shape[1])


def sum_into_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """The transpose of `group_valid_rows`: `[M, C]` -> `[count, C]`, by `rows: [M]` from -1 to `count` - 1."""
    return _Summing.apply(values, rows.int(), count)


def check_starts(starts: Tensor, points: Tensor) -> None:
    """The kernels read whatever rows these name."""
    bounds = torch.cat([starts.new_zeros(1), starts, starts.new_ones(1) * points.shape[0]])
    _check_bounds((bounds.diff() >= 0).all(), f"starts must rise from 0 to at most the {points.shape[0]} points")


def _check_bounds(is_within: Tensor, problem: str) -> None:
    """Without a host read."""
    if not is_within.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(is_within, problem)
    elif not is_within:
        raise IndexError(problem)


def as_positions(points: Tensor) -> Tensor:
    """In the one form that the kernels take."""
    return points.detach().float().contiguous()


class _Grouping(torch.autograd.Function):
    """A row's gradient is the sum, in a fixed order, over the places that gathered it."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.count = features.shape[0]
        ctx.backend = requested_backend()
        return GATHER_ROWS(features, rows)

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        [rows] = ctx.saved_tensors
        with use_backend(ctx.backend):
            return SUM_ROWS(gradient, rows, ctx.count), None


class _Summing(torch.autograd.Function):
    """A value's gradient is that of its row."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.backend = requested_backend()
        return SUM_ROWS(values, rows, count)

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        [rows] = ctx.saved_tensors
        with use_backend(ctx.backend):
            return GATHER_ROWS(gradient, rows), None, None


def probe_starts(inputs: ProbeInputs) -> Tensor:
    """Three frames, of which the middle one is empty."""
    return torch.tensor([0, inputs.rows // 3, inputs.rows // 3, inputs.rows])


def _probe_farthest_points(inputs: ProbeInputs, lowest_row_wins: bool) -> Arguments:
    return inputs.points(inputs.rows), probe_starts(inputs), 9, lowest_row_wins


def _probe_ball_query(inputs: ProbeInputs, slots: int) -> Arguments:
    points = inputs.points(inputs.rows)
    centres = inputs.points(3 * 21).view(3, 21, 3)
    return points, probe_starts(inputs), centres, 0.75, slots


def _probe_voxel_query(inputs: ProbeInputs, slots: int) -> Arguments:
    keys, shape = probe_sites(inputs, SUBMANIFOLD_WINDOW)
    cells = inputs.integers(-2, 9, inputs.rows, 4)  # some are outside the grid
    cells[:, 0] = (cells[:, 0] % 2) << 30  # the two frames that have sites
    points = inputs.points(len(keys))
    centres = inputs.points(inputs.rows)
    return keys, shape, points, cells, centres, (1, 1, 2), 1.5, slots


def _probe_gather_rows(inputs: ProbeInputs, dtype: torch.dtype, channels: int) -> Arguments:
    return inputs.normal(dtype, inputs.rows, channels), inputs.table(3).flatten()


def _probe_sum_rows(inputs: ProbeInputs, dtype: torch.dtype, channels: int) -> Arguments:
    """One row gets most of the values, and the last gets none."""
    values = inputs.normal(dtype, 3 * inputs.rows, channels)
    rows = inputs.table(3).flatten().clamp(max=7)
    return values, rows, min(9, inputs.rows)


def _fake_farthest_points(points: Tensor, starts: Tensor, count: int, lowest_row_wins: bool) -> Tensor:
    return starts.new_empty(starts.shape[0] - 1, count, dtype=torch.int32)


def _fake_ball_query(points: Tensor, starts: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    return starts.new_empty(centres.shape[0], centres.shape[1], slots, dtype=torch.int32)


def _fake_voxel_query(
    keys: Tensor, shape: Shape, points: Tensor, cells: Tensor, centres: Tensor, reach: Shape, radius: float, slots: int
) -> Tensor:
    return keys.new_empty(cells.shape[0], slots, dtype=torch.int32)


def _fake_gather_rows(features: Tensor, rows: Tensor) -> Tensor:
    return features.new_empty(rows.shape[0], features.shape[1])


def _fake_sum_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    return values.new_empty(count, values.shape[1])


def _last_argument(*arguments: object) -> tuple[object]:
    """A query's kernel is compiled for its number of slots, and the sampling's for its rule for ties."""
    return (arguments[-1],)


def _features_variant(features: Tensor, *_: object) -> tuple[torch.dtype, int]:
    return features.dtype, features.shape[1]


_USUAL_FEATURES = [(dtype, 35) for dtype in FLOAT_TYPES]  # type, channels
_KERNELS = {
    "cpu": Implementation("pcdet.ops.cpu.neighbours", self_check=False),
    "cuda": Implementation("ops_cuda.neighbours"),
}

FARTHEST_POINTS = Operator(
    reference.farthest_points,
    _KERNELS,
    Probe(_probe_farthest_points, variant=_last_argument, usual_variants=[(False,), (True,)]),
    fake=_fake_farthest_points,
)
BALL_QUERY = Operator(
    reference.ball_query,
    _KERNELS,
    Probe(_probe_ball_query, variant=_last_argument, usual_variants=[(4,)]),
    fake=_fake_ball_query,
)
VOXEL_QUERY = Operator(
    reference.voxel_query,
    _KERNELS,
    Probe(_probe_voxel_query, variant=_last_argument, usual_variants=[(4,)]),
    fake=_fake_voxel_query,
)
GATHER_ROWS = Operator(
    reference.gather_rows,
    _KERNELS,
    Probe(_probe_gather_rows, variant=_features_variant, usual_variants=_USUAL_FEATURES),
    fake=_fake_gather_rows,
)
SUM_ROWS = Operator(
    reference.sum_rows,
    _KERNELS,
    Probe(_probe_sum_rows, variant=_features_variant, usual_variants=_USUAL_FEATURES),
    fake=_fake_sum_rows,
)
