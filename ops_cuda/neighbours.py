"""Sampling points, finding their neighbours, and grouping those: the steps of PointNet++'s set abstraction.

The points `[P, 3]` of a whole batch lie frame after frame, and `starts: [B + 1]` gives each frame's first row. A query
fills a fixed number of *slots* with int32 rows: the first neighbours in row order, then the first one again, or all -1
if there is none. The kernels pass points around as a tuple of three tiles, for x, y and z.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks, program
from ops_cuda.tables import Shape, lower_bound

_SAMPLING_POINTS = 2048  # for one step of `_farthest`; a multiple of 1024
_KEYED_POINTS = 256  # for one program of `_ball_keys`
_BALL_QUERIES = 8  # for one program of `_balls`
# A ball query's grid has this many cells along each axis, around the origin. Its outermost cells reach to infinity.
_GRID_CELLS = tl.constexpr(1 << 14)
_CELL_MARGIN = 1.01  # a cell is this much wider than the radius, so that rounding cannot hide a neighbour
_NO_ROW = tl.constexpr(2**31 - 1)
_VOXEL_QUERIES = 128  # for one program of `_windows`
# The tile of features in `_gather` and `_sum`.
_ROWS = 32
_CHANNELS = 32


def farthest_points(points: Tensor, starts: Tensor, count: int, lowest_row_wins: bool) -> Tensor:
    """Farthest point sampling: a frame's first point, then always the one farthest from those chosen before.

    Reference: `pcdet.ops.reference.neighbours.farthest_points`.

    Args:
        points: `[P, 3]` float32, frame after frame.
        starts: `[B + 1]` int64: each frame's first row, and then P.
        count: How many to choose in each frame.
        lowest_row_wins: Whether a tie goes to the first row, and not by OpenPCDet's rule.

    Returns:
        `[B, count]` int32 rows. Once a frame's points are used up, its first one repeats. An empty frame gives -1.
    """
    frames = len(starts) - 1
    rows = starts.new_empty(frames, count, dtype=torch.int32)
    nearest = points.new_full((len(points),), torch.inf)
    inputs = (points.contiguous(), starts.contiguous())
    _farthest((frames,), rows, *inputs, nearest, count, lowest_row_wins, _SAMPLING_POINTS, num_warps=8)
    return rows


def ball_query(points: Tensor, starts: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    """Finds the first points of its frame that lie around each centre.

    The points are sorted into cubic cells of about the radius, so each centre looks into only 27 of those.

    Reference: `pcdet.ops.reference.neighbours.ball_query`.

    Args:
        points: `[P, 3]` float32 in metres, frame after frame.
        starts: `[B + 1]` int64: each frame's first row, and then P.
        centres: `[B, Q, 3]` float32 in metres.
        radius: A neighbour is nearer than this, in metres.
        slots: How many neighbours to give for each centre.

    Returns:
        `[B, Q, slots]` int32 rows of `points`.
    """
    frames, queries, _ = centres.shape
    rows = starts.new_full((frames, queries, slots), -1, dtype=torch.int32)
    points = points.contiguous()
    count = len(points)
    cells_per_metre = 1 / max(_CELL_MARGIN * abs(radius), 1e-6)

    keys = starts.new_empty(count)
    inputs = (points, starts.contiguous(), count, frames + 1, (frames + 1).bit_length())
    _ball_keys((blocks(count, _KEYED_POINTS),), keys, *inputs, cells_per_metre, _KEYED_POINTS)
    keys, order = keys.sort(stable=True)  # so each cell's rows ascend

    grid = (blocks(queries, _BALL_QUERIES), frames)
    sorted_points = (keys, order, points, count, count.bit_length())
    _balls(grid, rows, *sorted_points, centres.contiguous(), queries, cells_per_metre, radius**2, slots, _BALL_QUERIES)
    return _fill_spare_slots(rows)


def voxel_query(
    keys: Tensor, shape: Shape, points: Tensor, cells: Tensor, centres: Tensor, reach: Shape, radius: float, slots: int
) -> Tensor:
    """A ball query among the sites of a sparse tensor, which looks only at a window of cells around each centre.

    Reference: `pcdet.ops.reference.neighbours.voxel_query`.

    Args:
        keys: `[P]` int64: the sorted keys of the sites.
        shape: Their grid, by z, y and x.
        points: `[P, 3]` float32: where the sites lie, in metres.
        cells: `[Q, 4]` int64: the frame, z, y and x of each centre's cell, which may be outside the grid.
        centres: `[Q, 3]` float32 in metres.
        reach: How many cells to look to either side, by z, y and x.
        radius: A neighbour is no farther than this, in metres.
        slots: How many neighbours to give for each centre.

    Returns:
        `[Q, slots]` int32 rows of `keys`.
    """
    queries = len(cells)
    rows = keys.new_full((queries, slots), -1, dtype=torch.int32)
    halvings = len(keys).bit_length()
    grid = (blocks(queries, _VOXEL_QUERIES),)
    inputs = (keys.contiguous(), points.contiguous(), cells.contiguous(), centres.contiguous())
    _windows(grid, rows, *inputs, len(keys), halvings, queries, *shape, *reach, radius**2, slots, _VOXEL_QUERIES)
    return _fill_spare_slots(rows)


def gather_rows(features: Tensor, rows: Tensor) -> Tensor:
    """Copies the features of a query's neighbours.

    Reference: `pcdet.ops.reference.neighbours.gather_rows`.

    Args:
        features: `[N, C]`.
        rows: `[M]` int32, from -1 to N - 1.

    Returns:
        `[M, C]`, with zeros for -1.
    """
    entries = len(rows)
    channels = features.shape[1]
    grouped = features.new_empty(entries, channels)
    grid = (blocks(entries, _ROWS), blocks(channels, _CHANNELS))
    _gather(grid, grouped, features.contiguous(), rows.contiguous(), entries, channels, _ROWS, _CHANNELS)
    return grouped


def sum_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """Adds up the values that go to each row: the gradient of `gather_rows`.

    Atomic additions have no fixed order. So the entries are sorted by row, and each row sums its run of them.

    Reference: `pcdet.ops.reference.neighbours.sum_rows`.

    Args:
        values: `[M, C]`.
        rows: `[M]` int32: where each goes, from 0 to `count` - 1. Those with -1 are left out.
        count: The number of rows.

    Returns:
        `[count, C]`, of the values' type. The sums are kept in float32.
    """
    sorted_rows, order = rows.long().sort(stable=True)
    run_starts = torch.searchsorted(sorted_rows, torch.arange(count + 1, device=rows.device))
    channels = values.shape[1]
    sums = values.new_empty(count, channels)
    grid = (count, blocks(channels, _CHANNELS))
    _sum(grid, sums, values.contiguous(), order, run_starts, channels, _ROWS, _CHANNELS)
    return sums


def _fill_spare_slots(rows: Tensor) -> Tensor:
    """Repeats each query's first neighbour in the slots that a kernel left at -1."""
    return rows.where(rows >= 0, rows[..., :1])


@Kernel
def _farthest(
    rows: tl.tensor,  # out: [frames, count]
    points: tl.tensor,  # [P, 3]
    starts: tl.tensor,  # [frames + 1]
    nearest: tl.tensor,  # scratch: [P], each point's squared distance to the nearest chosen one, infinite at first
    count: tl.int64,
    LOWEST_ROW_WINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program samples a whole frame, since each choice depends on those before it.

    After each choice it goes through the frame, `[BLOCK]` points at a time, and lowers `nearest`. Each lane remembers
    the farthest point that it has met, so the lanes need to be compared only once for each choice.
    """
    frame = program(0)
    first = tl.load(starts + frame)
    end = tl.load(starts + frame + 1)
    chosen = first
    lane = tl.arange(0, BLOCK).to(tl.int64)
    # All rows of a lane have the same lowest ten bits. The least in reverse wins a tie, and then the lowest row.
    rank = tl.zeros_like(lane)
    if not LOWEST_ROW_WINS:
        for bit in tl.static_range(10):
            rank |= ((lane >> bit) & 1) << (41 - bit)
    for step in range(count):
        tl.store(rows + frame * count + step, tl.where(end > first, chosen, -1).to(tl.int32))
        chosen_point = load_points(points, chosen, end > first)

        best_distance = tl.zeros((BLOCK,), tl.float32) - 1
        best_row = lane + first
        for start in range(first, end, BLOCK):
            row = lane + start
            to_chosen = squared_distance(load_points(points, row, row < end), chosen_point)
            to_earlier = tl.load(nearest + row, mask=row < end, other=-1)  # with -1, a lane past the end never wins
            distance = tl.minimum(to_chosen, to_earlier)
            tl.store(nearest + row, distance, mask=row < end)
            new_best_distance = tl.maximum(best_distance, distance)
            best_row = tl.where(distance > best_distance, row, best_row)
            best_distance = new_best_distance

        is_farthest = best_distance == tl.max(best_distance)
        chosen = tl.min(tl.where(is_farthest, rank | best_row, 1 << 42)) & 0xFFFFFFFF
        tl.debug_barrier()  # __syncthreads(): another warp may read these distances in the next round


@Kernel
def _ball_keys(
    keys: tl.tensor,  # out: [P]
    points: tl.tensor,  # [P, 3]
    starts: tl.tensor,  # [frames + 1]
    point_count: tl.int64,
    start_count: tl.int64,
    halvings: tl.int64,
    cells_per_metre: float,
    BLOCK: tl.constexpr,
) -> None:
    """One program finds the frames and the cells of `[BLOCK]` points."""
    row = block(0, BLOCK)
    is_point = row < point_count
    frame = lower_bound(starts, start_count, halvings, row + 1, is_point) - 1
    tl.store(keys + row, _cell_key(frame, load_points(points, row, is_point), cells_per_metre), mask=is_point)


@Kernel
def _balls(
    rows: tl.tensor,  # out: [frames, queries, SLOTS], -1 at first
    keys: tl.tensor,  # [P], sorted
    order: tl.tensor,  # [P]: the row of each key
    points: tl.tensor,  # [P, 3]
    point_count: tl.int64,
    halvings: tl.int64,
    centres: tl.tensor,  # [frames, queries, 3]
    queries: tl.int64,
    cells_per_metre: float,
    squared_radius: float,
    SLOTS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """One program serves `QUERIES` centres of one frame. Each centre has a lane for each of the 27 cells around it.

    The neighbours must come in the order of their rows, so the cells' lists are merged. In a round, every lane looks at
    the next point of its cell, and passes it if it is too far. A point that is near waits until no lane has a lower
    row, and then takes the next slot.
    """
    query_in_frame = block(0, QUERIES)[:, None]
    frame = program(1)
    query = frame * queries + query_in_frame
    centre = load_points(centres, query, query_in_frame < queries)

    lane = tl.arange(0, 32).to(tl.int64)[None, :]
    step = ((lane // 9 - 1) * _GRID_CELLS + lane // 3 % 3 - 1) * _GRID_CELLS + lane % 3 - 1
    key = _cell_key(frame, centre, cells_per_metre) + step
    has_cell = (query_in_frame < queries) & (lane < 27)
    cursor = lower_bound(keys, point_count, halvings, key, has_cell)
    end = lower_bound(keys, point_count, halvings, key + 1, has_cell)

    found = tl.zeros((QUERIES, 1), tl.int64)
    is_looking = has_cell & (cursor < end)
    while tl.max(is_looking.to(tl.int32)) > 0:
        row = tl.load(order + cursor, mask=is_looking, other=_NO_ROW)
        is_near = is_looking & (squared_distance(load_points(points, row, is_looking), centre) < squared_radius)
        is_next = is_near & (row == tl.min(row, axis=1)[:, None])
        slot = tl.broadcast_to(query * SLOTS + found, (QUERIES, 32))
        tl.store(rows + slot, row.to(tl.int32), mask=is_next)

        found += tl.sum(is_next.to(tl.int64), axis=1)[:, None]
        is_waiting = is_near & ~is_next
        cursor += tl.where(is_waiting, 0, 1).to(tl.int64)
        is_looking &= (cursor < end) & (found < SLOTS)


@Kernel
def _windows(
    rows: tl.tensor,  # out: [queries, SLOTS], -1 at first
    keys: tl.tensor,  # [key_count], sorted
    points: tl.tensor,  # [key_count, 3]
    cells: tl.tensor,  # [queries, 4]
    centres: tl.tensor,  # [queries, 3]
    key_count: tl.int64,
    halvings: tl.int64,
    queries: tl.int64,
    depth: tl.int64,
    height: tl.int64,
    width: tl.int64,
    reach_z: tl.int64,
    reach_y: tl.int64,
    reach_x: tl.int64,
    squared_radius: float,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program serves `[BLOCK]` centres, one to a lane.

    A line of the window, the cells that differ only in x, has consecutive keys. So a binary search finds its first
    site, and the others follow it in `keys`.
    """
    query = block(0, BLOCK)
    is_query = query < queries
    found = tl.zeros_like(query)
    centre = load_points(centres, query, is_query)
    frame = tl.load(cells + query * 4, mask=is_query, other=0)
    cell_z = tl.load(cells + query * 4 + 1, mask=is_query, other=0)
    cell_y = tl.load(cells + query * 4 + 2, mask=is_query, other=0)
    cell_x = tl.load(cells + query * 4 + 3, mask=is_query, other=0)

    window_depth = 2 * reach_z + 1
    window_height = 2 * reach_y + 1
    for line in range(window_depth * window_height):
        z = cell_z - reach_z + line // window_height
        y = cell_y - reach_y + line % window_height
        is_searching = is_query & (found < SLOTS) & (z >= 0) & (z < depth) & (y >= 0) & (y < height)

        # The window is cut off at the grid's edges, beyond which the keys belong to other lines.
        line_key = ((frame * depth + z) * height + y) * width
        first_key = line_key + tl.maximum(cell_x - reach_x, 0)
        cursor = lower_bound(keys, key_count, halvings, first_key, is_searching)
        for _ in range(2 * reach_x + 1):
            is_searching &= cursor < key_count
            key = tl.load(keys + cursor, mask=is_searching, other=0)
            last_key = line_key + tl.minimum(cell_x + reach_x, width - 1)
            is_searching &= key <= last_key

            has_room = is_searching & (found < SLOTS)
            point = load_points(points, cursor, is_searching)
            is_hit = has_room & (squared_distance(point, centre) <= squared_radius)
            tl.store(rows + query * SLOTS + found, cursor.to(tl.int32), mask=is_hit)
            found += is_hit.to(tl.int64)
            cursor += 1


@Kernel
def _gather(
    grouped: tl.tensor,  # out: [entries, C]
    features: tl.tensor,  # [N, C]
    rows: tl.tensor,  # [entries]
    entries: tl.int64,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program copies a `[ROWS, CHANNELS]` tile of the result."""
    entry = block(0, ROWS)[:, None]
    channel = block(1, CHANNELS)[None, :]
    row = tl.load(rows + entry, mask=entry < entries, other=-1).to(tl.int64)
    values = tl.load(features + row * C + channel, mask=(row >= 0) & (channel < C), other=0)
    tl.store(grouped + entry * C + channel, values, mask=(entry < entries) & (channel < C))


@Kernel
def _sum(
    sums: tl.tensor,  # out: [rows, C]
    values: tl.tensor,  # [entries, C]
    order: tl.tensor,  # [entries]: the entries, sorted by their rows
    run_starts: tl.tensor,  # [rows + 1]: where each row's entries begin in `order`
    C: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program sums `CHANNELS` channels of one row.

    A run can be long, so it is added up in `[ROWS, CHANNELS]` partial sums, which are reduced once at the end.
    """
    channel = block(1, CHANNELS)
    row = program(0)
    end = tl.load(run_starts + row + 1)
    first = tl.load(run_starts + row)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(first, end, ROWS):
        place = (tl.arange(0, ROWS).to(tl.int64) + start)[:, None]
        entry = tl.load(order + place, mask=place < end, other=0)
        total += tl.load(values + entry * C + channel[None, :], mask=(place < end) & (channel[None, :] < C), other=0)
    tl.store(sums + row * C + channel, tl.sum(total, axis=0), mask=channel < C)


@triton.jit
def load_points(points: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """x, y and z at some rows of `points: [P, 3]`, each in the shape of `row`."""
    point = points + row * 3
    x = tl.load(point, mask=mask, other=0)
    y = tl.load(point + 1, mask=mask, other=0)
    z = tl.load(point + 2, mask=mask, other=0)
    return x, y, z


@triton.jit
def _cell_key(frame: tl.tensor, point: tl.tuple, cells_per_metre: tl.tensor) -> tl.tensor:
    """The int64 key of the ball query's cell that holds each point: by frame, z, y and x."""
    x = _cell(point[0] * cells_per_metre)
    y = _cell(point[1] * cells_per_metre)
    z = _cell(point[2] * cells_per_metre)
    return ((frame * _GRID_CELLS + z) * _GRID_CELLS + y) * _GRID_CELLS + x


@triton.jit
def _cell(position: tl.tensor) -> tl.tensor:
    """Along one axis. A cell stays free at either end, so that every point has cells on both sides."""
    limit = _GRID_CELLS // 2 - 2
    position = tl.where(position == position, position, 0.0)  # only a NaN differs from itself
    return tl.floor(tl.minimum(tl.maximum(position, -limit), limit)).to(tl.int64) + _GRID_CELLS // 2


@triton.jit
def squared_distance(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Between two tiles of points, which broadcast against each other."""
    x = a[0] - b[0]
    y = a[1] - b[1]
    z = a[2] - b[2]
    return x * x + y * y + z * z
