"""Keypoints only where a second stage will look: near its RoIs (PV-RCNN++; Shi et al., 2022).

Farthest point sampling takes time in the product of the points and the samples. Cutting the scan into sectors around
the sensor shrinks both, and lets a GPU sample the sectors side by side.
"""

import math

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pcdet.config.settings import Settings
from pcdet.models.point_rows import PointRows
from pcdet.ops.neighbours import farthest_points, frame_starts, group_valid_rows
from pcdet.ops.regions import three_nearest
from pcdet.ops.transfers import upload


class SectorSettings(Settings):
    """Sectorised, proposal-centric sampling (SPC)."""

    num_sectors: PositiveInt = 6
    """The equal sectors around the sensor. Each gets keypoints in proportion to its points."""
    sample_radius_with_roi: NonNegativeFloat = 1.6
    """Keypoints lie within this many metres of the sphere around a RoI."""


def near_rois(points: PointRows, rois: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Whether each point is near the RoI whose centre is nearest to it.

    Args:
        points: N of them.
        rois: `[B, R, 7]`.
        labels: `[B, R]`, with 0 for padding, which no point is near.
        margin: How far a point may be from the sphere around that RoI, in metres.

    Returns:
        `[N]` bool.
    """
    centres = rois[..., :3].where(labels[..., None] > 0, torch.inf).flatten(0, 1)
    lists = torch.arange(len(centres), device=rois.device).view_as(labels)
    rows = three_nearest(centres, lists, points.xyz, points.frames)[:, 0]
    nearest = group_valid_rows(rois.flatten(0, 1), rows)
    return (rows >= 0) & ((points.xyz - nearest[:, :3]).norm(dim=1) < nearest[:, 3:6].norm(dim=1) / 2 + margin)


def sample_by_sector(points: PointRows, wanted: Tensor, sectors: int, count: int, least: int) -> tuple[Tensor, Tensor]:
    """Spread about `count` keypoints over the wanted points of each frame. This reads the device once.

    A frame without wanted points gets its first point, and one without any gets the origin.

    Args:
        points: N of them.
        wanted: `[N]` bool.
        sectors: How many there are around the sensor.
        count: Each sector's share of this is rounded up, and is at most its number of points.
        least: The fewest keypoints in the whole batch, 1 or 2. A lone one is repeated to make up for that.

    Returns:
        The keypoints `[B, K, 3]`, padded to the most that a frame has, and the rows of those in use among all `B * K`.
    """
    xyz, frames, batch_size = points
    angles = xyz[:, 1].atan2(xyz[:, 0]) + math.pi
    # As in OpenPCDet, a point at the very end of the turn is counted, but lies in a sector that is not sampled.
    sector = (angles / (2 * math.pi / sectors)).nan_to_num(0).floor().clamp(0, sectors).long()
    part_count = batch_size * (sectors + 1)
    parts, order = (frames * (sectors + 1) + sector).where(wanted, part_count).sort(stable=True)
    starts = frame_starts(parts, part_count)
    sizes = starts.diff().view(batch_size, -1).tolist()

    shares = [[_share(size, sum(frame), count) for size in frame[:-1]] for frame in sizes]
    most = max(1, *map(max, shares))
    by_sector = xyz[order]
    sampled = group_valid_rows(by_sector, farthest_points(by_sector, starts, most).flatten())
    first_rows = points.starts
    firsts = first_rows[:-1].where(first_rows.diff() > 0, -1)
    choices = torch.cat([sampled, group_valid_rows(xyz, firsts)])

    rows_by_frame = []
    for frame, frame_shares in enumerate(shares):
        rows = torch.arange((sectors + 1) * most).view(-1, most)[:sectors] + frame * (sectors + 1) * most
        rows = rows[torch.arange(most) < torch.tensor(frame_shares)[:, None]]
        rows_by_frame.append(rows if len(rows) else torch.tensor([len(sampled) + frame]))
    if sum(map(len, rows_by_frame)) < least:
        rows_by_frame = [rows_by_frame[0].repeat(least)]
    padded = pad_sequence(rows_by_frame, batch_first=True, padding_value=-1)
    used = (padded >= 0).flatten().nonzero()[:, 0]
    return group_valid_rows(choices, upload(padded, xyz.device)), upload(used, xyz.device)


def _share(size: int, total: int, count: int) -> int:
    """The keypoints of a sector that has `size` of its frame's `total` points."""
    return min(size, math.ceil(size / max(1, total) * count))
