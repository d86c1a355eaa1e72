"""Finds the LiDAR site whose features gate each site that only the cameras have."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pcdet.ops import ball_query, farthest_points
from pcdet.ops.neighbours import frame_starts
from pcdet.ops.regions import three_nearest


class PartnerSearch(NamedTuple):
    """The limits of the search. Distances are in cells, whatever a cell's sides are in metres.

    Attributes:
        centres: The most sites of a frame that search for themselves.
        reach: A partner is nearer than this.
        radius: A centre hands its partner on to sites that are nearer than this.
        slots: The most sites that it hands it on to.
    """

    centres: int
    reach: float
    radius: float
    slots: int


@torch.no_grad()
def find_partners(sites: Tensor, lidar_sites: Tensor, batch_size: int, search: PartnerSearch) -> Tensor:
    """Give each site a near LiDAR site of its frame, with no table of distances and no host read.

    In a frame with few sites, each takes the nearest. Otherwise evenly spread *centres* do, and hand theirs on to the
    sites around them. The lowest row wins a tie, and the last centre a site that several reach.

    Args:
        sites: `[N, 4]`: the frame, which does not fall, then z, y and x.
        lidar_sites: `[M, 4]`, likewise.
        batch_size: B.
        search: The limits.

    Returns:
        `[N]` int32 rows of `lidar_sites`, or -1.
    """
    if len(sites) == 0 or len(lidar_sites) == 0:
        return sites.new_full((len(sites),), -1, dtype=torch.int32)
    cells = sites[:, 1:].float()
    starts = frame_starts(sites[:, 0], batch_size)
    has_few = (starts.diff() <= search.centres)[:, None]
    count = min(search.centres, len(sites))

    all_rows = starts[:-1, None] + torch.arange(count, device=sites.device)
    all_rows = all_rows.where(all_rows < starts[1:, None], -1)
    centres = all_rows.where(has_few, farthest_points(cells, starts, count, lowest_row_wins=True))  # [B, count]
    partners = _nearest_within(cells[centres], lidar_sites, search.reach)

    around = ball_query(cells, starts, cells[centres], search.radius, search.slots)
    takers = centres[..., None].where(has_few[..., None], around).where(partners[..., None] >= 0, -1)
    numbers = torch.arange(1, centres.numel() + 1, device=sites.device).view(batch_size, count, 1).expand_as(takers)
    last_centres = starts.new_zeros(1 + len(sites)).scatter_reduce_(0, takers.flatten() + 1, numbers.flatten(), "amax")
    return functional.pad(partners.flatten(), (1, 0), value=-1)[last_centres[1:]]


def _nearest_within(queries: Tensor, lidar_sites: Tensor, reach: float) -> Tensor:
    """`[B, Q]` int32 rows or -1, for `queries: [B, Q, 3]`."""
    batch_size, count, _ = queries.shape
    cells = lidar_sites[:, 1:].float()
    starts = frame_starts(lidar_sites[:, 0], batch_size)
    frame_rows = starts[:-1, None] + torch.arange(len(cells), device=cells.device)
    frame_rows = frame_rows.where(frame_rows < starts[1:, None], -1)
    frames = torch.arange(batch_size * count, device=cells.device) // count

    nearest = three_nearest(cells, frame_rows, queries.flatten(0, 1), frames)[:, 0].view(batch_size, count)
    is_near = (cells[nearest.long()] - queries).square().sum(2) < reach**2
    return nearest.where(is_near, -1)
