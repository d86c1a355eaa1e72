"""Which points lie in a box or in the cells of a cube, and which are nearest: what point-based second stages ask.

As in `neighbours`, the points `[P, 3]` of a batch lie frame after frame, and `starts: [B + 1]` gives each frame's first
row. Results are int32 rows of the points, with -1 for none. A point that is not finite is never found, so a caller can
hide points without a host read. Distances are rounded as in plain float32, on a GPU too, since ties decide results.
"""

import torch
from torch import Tensor

from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.neighbours import as_positions, check_starts, probe_starts
from pcdet.ops.probe import Arguments, Probe, ProbeInputs
from pcdet.ops.reference import regions as reference
from pcdet.ops.window import Shape


def box_query(points: Tensor, starts: Tensor, boxes: Tensor, slots: int, margin: float = 0.0) -> tuple[Tensor, Tensor]:
    """Lists the first points of its own frame in each box. A point on a face is inside.

    Args:
        points: `[P, 3]` in metres, frame after frame.
        starts: `[B + 1]` int64: each frame's first row, and then P.
        boxes: `[B, R, 7]`: the centre and the size in metres, and the heading in radians.
        slots: The most points to list for a box. With 0 they are only counted.
        margin: Metres by which each of a box's four sides moves outwards.

    Returns:
        `[B, R, slots]` rows in ascending order and then -1, and `[B, R]` int32 counts of all the points in each box.
    """
    check_starts(starts, points)
    boxes = as_positions(boxes)
    half_sizes = [boxes[..., 3:5] / 2 + margin, boxes[..., 5:6] / 2]
    heading = boxes[..., 6:7]
    regions = torch.cat([boxes[..., :3], *half_sizes, heading.cos(), heading.sin()], dim=2)
    return BOX_QUERY(as_positions(points), starts, regions, slots)


def first_in_cells(points: Tensor, starts: Tensor, centres: Tensor, reach: float, cells: Shape) -> Tensor:
    """Cuts a cube around each centre into cells, and finds the first point of its frame in each cell.

    Args:
        points: `[P, 3]` in metres, frame after frame.
        starts: `[B + 1]` int64: each frame's first row, and then P.
        centres: `[B, Q, 3]` in metres.
        reach: Half of a cube's side, in metres. The cubes are aligned with the axes.
        cells: The cells along x, y and z. They are numbered with x slowest. As in OpenPCDet, a point on an upper face
            spills over into the cell with the next such number.

    Returns:
        `[B, Q, all cells]` rows.
    """
    check_starts(starts, points)
    return FIRST_IN_CELLS(as_positions(points), starts, as_positions(centres), reach, tuple(cells))


def three_nearest(points: Tensor, lists: Tensor, queries: Tensor, list_numbers: Tensor) -> Tensor:
    """Finds the three points that are nearest to each query, among those of a list.

    Args:
        points: `[P, 3]` in metres.
        lists: `[G, S]` int32 rows of `points`. Each list ascends, and may end in -1s.
        queries: `[N, 3]` in metres.
        list_numbers: `[N]`: the list that each query searches. It is fastest if equal numbers stand together.

    Returns:
        `[N, 3]` rows, nearest first and the earlier of two that tie. With fewer than three, the nearest fills up.
    """
    lists = lists.int().contiguous()
    rows = THREE_NEAREST(as_positions(points), lists, as_positions(queries), list_numbers.long().contiguous())
    return rows.where(rows >= 0, rows[:, :1])


def _probe_box_query(inputs: ProbeInputs) -> Arguments:
    centres = inputs.points(3 * 11)
    half_sizes = inputs.points(3 * 11) / 2
    headings = inputs.integers(0, 3, 3 * 11, 1) * 0.7
    regions = torch.cat([centres, half_sizes, headings.cos(), headings.sin()], dim=1)
    return inputs.points(inputs.rows), probe_starts(inputs), regions.view(3, 11, 8), 5


def _probe_first_in_cells(inputs: ProbeInputs, cells: Shape) -> Arguments:
    return inputs.points(inputs.rows), probe_starts(inputs), inputs.points(3 * 21).view(3, 21, 3), 0.75, cells


def _probe_three_nearest(inputs: ProbeInputs) -> Arguments:
    """Lists of all rows, of none, of two and of half of them."""
    rows = torch.arange(inputs.rows, dtype=torch.int32)
    lengths = torch.tensor([inputs.rows, 0, 2, inputs.rows // 2])
    lists = rows.where(rows < lengths[:, None], -1)
    return inputs.points(inputs.rows), lists, inputs.points(45), inputs.integers(0, 4, 45)


def _fake_box_query(points: Tensor, starts: Tensor, regions: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    counts = starts.new_empty(regions.shape[:2], dtype=torch.int32)
    return counts.new_empty(regions.shape[0], regions.shape[1], slots), counts


def _fake_first_in_cells(points: Tensor, starts: Tensor, centres: Tensor, reach: float, cells: Shape) -> Tensor:
    return starts.new_empty(centres.shape[0], centres.shape[1], cells[0] * cells[1] * cells[2], dtype=torch.int32)


def _fake_three_nearest(points: Tensor, lists: Tensor, queries: Tensor, list_numbers: Tensor) -> Tensor:
    return lists.new_empty(queries.shape[0], 3)


_KERNELS = {
    "cpu": Implementation("pcdet.ops.cpu.regions", self_check=False),
    "cuda": Implementation("ops_cuda.regions"),
}

BOX_QUERY = Operator(reference.box_query, _KERNELS, Probe(_probe_box_query), fake=_fake_box_query)
FIRST_IN_CELLS = Operator(
    reference.first_in_cells,
    _KERNELS,
    Probe(_probe_first_in_cells, variant=lambda *arguments: (arguments[-1],), usual_variants=[((3, 2, 4),)]),
    fake=_fake_first_in_cells,
)
THREE_NEAREST = Operator(reference.three_nearest, _KERNELS, Probe(_probe_three_nearest), fake=_fake_three_nearest)
