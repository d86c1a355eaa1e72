import torch
from torch import Tensor

from pcdet.ops.window import Shape, encode_keys

_PAIRS_AT_ONCE = 1 << 22


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    x, y, z = (a - b).square().unbind(-1)
    return x + y + z


def _in_frame(points: Tensor, starts: Tensor) -> Tensor:
    """`[B, P]`."""
    rows = torch.arange(len(points), device=points.device)
    return (rows >= starts[:-1, None]) & (rows < starts[1:, None])


def farthest_points(points: Tensor, starts: Tensor, count: int) -> Tensor:
    points = torch.nn.functional.pad(points, (0, 0, 0, 1))  # so that there is a row to point at
    nearest, chosen = torch.where(_in_frame(points, starts), torch.inf, -1), []
    for _ in range(count):
        chosen.append(nearest.argmax(1))
        nearest = nearest.minimum(_squared_distances(points, points[chosen[-1], None]))
    return torch.stack(chosen, dim=1).where(starts.diff()[:, None] > 0, -1).int()


def _first(hits: Tensor, rows: Tensor, slots: int) -> Tensor:
    """The `rows` of the first `hits` along the last axis, filled up with the very first."""
    place = (hits.cumsum(-1) - 1).where(hits, slots).clamp(max=slots)  # a spare slot takes the rest
    found = place.new_full((*hits.shape[:-1], slots + 1), -1).scatter_(-1, place, rows.expand_as(hits))[..., :slots]
    return found.where(found >= 0, found[..., :1]).int()


def ball_query(points: Tensor, starts: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    own, rows = _in_frame(points, starts)[:, None], torch.arange(len(points), device=points.device)
    parts = centres.split(1 + _PAIRS_AT_ONCE // max(1, own.numel()), dim=1)
    near = (own & (_squared_distances(points, part[:, :, None]) < radius**2) for part in parts)
    return torch.cat([_first(hits, rows, slots) for hits in near], dim=1)


def voxel_query(
    keys: Tensor, shape: Shape, points: Tensor, cells: Tensor, centres: Tensor, reach: Shape, radius: float, slots: int
) -> Tensor:
    axes = [torch.arange(-own, own + 1, device=keys.device) for own in reach]
    offsets = [axis.flatten() for axis in torch.meshgrid(*axes, indexing="ij")]
    ended, points = torch.nn.functional.pad(keys, (0, 1), value=-2), torch.nn.functional.pad(points, (0, 0, 0, 1))
    size, found = 1 + _PAIRS_AT_ONCE // len(offsets[0]), []
    for own, centre in zip(cells[..., None].split(size), centres[:, None].split(size), strict=True):
        z, y, x = places = [own[:, 1 + axis] + offsets[axis] for axis in range(3)]
        inside = torch.stack([(place >= 0) & (place < n) for place, n in zip(places, shape, strict=True)]).all(0)
        wanted = encode_keys(own[:, 0], z, y, x, shape).where(inside, -1)
        rows = torch.searchsorted(keys, wanted)
        found.append(
            _first((ended[rows] == wanted) & (_squared_distances(points[rows], centre) <= radius**2), rows, slots)
        )
    return torch.cat(found)


def gather_rows(features: Tensor, rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(features, (0, 0, 1, 0)).index_select(0, rows + 1)


def sum_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """The transpose of `gather_rows`. Sorted, because adding in place has no fixed order on a GPU."""
    rows, order = rows.long().sort(stable=True)
    ends = torch.searchsorted(rows, torch.arange(-1, count + 1, device=rows.device))
    exact = values[order].to(torch.promote_types(values.dtype, torch.float32))
    return torch.segment_reduce(exact, "sum", lengths=ends.diff(), unsafe=True)[1:].to(values.dtype)
