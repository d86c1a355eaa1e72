"""A small PointNet that fits a rough box to the points in and around it (after LiDAR R-CNN; Li et al., 2021).

It sees them in the box's own frame, so what it learns from one object holds at every place and heading.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcdet.models.point_rows import PointRows
from pcdet.models.roi_heads.local_frame import into_frame, out_of_frame, points_into_frame
from pcdet.ops.regions import box_query
from pcdet.ops.transfers import constant

_POINTS = 96  # for each box
_MARGINS = (1.25, 1.25, 1.0)  # around a box, in cells
_POINT_INPUTS = 9
_BOX_INPUTS = 7
_RESIDUAL_UNIT = 0.2  # residuals are small, and a layer learns values near 1 best
_SCATTERING = (73_856_093, 19_349_663, 83_492_791)  # primes for a spatial hash (Teschner et al., 2003)
_SCATTERING_RANGE = 1_000_003


class Refinement(NamedTuple):
    """What the refiner says of `[B, K]` boxes.

    Attributes:
        residuals: `[B, K, 7]`, as `residuals_to` defines them.
        score_logits: `[B, K]`: how well the refined box fits an object.
        flip_logits: `[B, K]`: whether the object faces the other way.
        class_logits: `[B, K, classes]`, before the softmax.
    """

    residuals: Tensor
    score_logits: Tensor
    flip_logits: Tensor
    class_logits: Tensor


class BoxRefiner(nn.Module):
    """Corrects, scores and classifies boxes. It has no BatchNorm, which padding would distort.

    Args:
        context_channels: The width of the features that come with each box.
        classes: Their number.
    """

    def __init__(self, context_channels: int, classes: int) -> None:
        super().__init__()
        self.point = nn.Linear(_POINT_INPUTS, 48)
        self.box = nn.Linear(_BOX_INPUTS, 48, bias=False)
        self.first = nn.Linear(48, 48)
        self.second = nn.Linear(48, 96)
        self.hidden = nn.Sequential(
            nn.Linear(48 + 96 + _BOX_INPUTS + context_channels, 192),
            nn.LayerNorm(192),
            nn.ReLU(),
            nn.Linear(192, 192),
            nn.LayerNorm(192),
            nn.ReLU(),
        )
        self.output = nn.Linear(192, 9)
        self.kind = nn.Linear(192, classes)
        nn.init.normal_(self.output.weight, std=0.001)

    def forward(self, points: PointRows, boxes: Tensor, support: Tensor, context: Tensor, cell: Tensor) -> Refinement:
        """Look at `boxes: [B, K, 7]`.

        Args:
            points: In the order of `scattered`, since a box takes its first ones.
            boxes: In metres and radians.
            support: `[B, K]`: how strongly the first stage believes in each.
            context: `[B, K, context_channels]`: the first stage's features.
            cell: `[3]`: the unit of length, in metres.
        """
        grown = boxes + functional.pad(2 * constant(_MARGINS, like=cell) * cell, (3, 1))
        rows, counts = box_query(points.xyz, points.starts, grown, _POINTS)
        slots = torch.arange(_POINTS, device=rows.device)
        rows = rows.gather(2, slots.fmod(counts[..., None].clamp(min=1))).long()  # too few points are repeated
        xyz = functional.pad(points.xyz, (0, 0, 0, 1))[rows]  # row -1 is there even if no point is
        local = points_into_frame(xyz, boxes[:, :, None]) * (rows >= 0)[..., None]
        half_sizes = boxes[:, :, None, 3:6] / 2
        of_points = torch.cat([local / (4 * cell), local / half_sizes, (local.abs() - half_sizes) / cell], dim=3)

        to_sensor = points_into_frame(torch.zeros_like(boxes[..., :3]), boxes)[..., :2]
        bearing = to_sensor / to_sensor.norm(dim=2, keepdim=True).clamp(min=1e-6)
        amounts = torch.stack([counts.to(support.dtype), support], dim=2)
        of_boxes = torch.cat([(boxes[..., 3:6] / (4 * cell)).log(), bearing, (1 + amounts).log() / 3], dim=2)

        first = self.first((self.point(of_points) + self.box(of_boxes)[:, :, None]).relu()).relu()
        hidden = self.hidden(torch.cat([self.second(first).amax(2), first.mean(2), of_boxes, context], dim=2))
        output = self.output(hidden)
        return Refinement(_RESIDUAL_UNIT * output[..., :7], output[..., 7], output[..., 8], self.kind(hidden))


def scattered(means: Tensor, coords: Tensor, batch_size: int) -> PointRows:
    """The voxels' mean points `[V, 3 or more]`, in an order that depends only on their `coords: [V, 4]`.

    It is an even mix within each frame, so that the first points in a box come from all over it.
    """
    frames, z, y, x = coords.long().unbind(1)
    mixed = (x * _SCATTERING[0] + y * _SCATTERING[1] + z * _SCATTERING[2]).fmod(_SCATTERING_RANGE)
    order = (frames * _SCATTERING_RANGE + mixed).sort(stable=True).indices
    return PointRows(means[order, :3], frames[order], batch_size)


def residuals_to(targets: Tensor, boxes: Tensor) -> Tensor:
    """`[..., 7]`: the shift along each box's own axes as a share of its size, the sizes' log ratios, and the turn."""
    local = into_frame(targets, boxes)
    sizes = boxes[..., 3:6]
    return torch.cat([local[..., :3] / sizes, (local[..., 3:6] / sizes).log(), local[..., 6:]], dim=-1)


def with_residuals(boxes: Tensor, residuals: Tensor) -> Tensor:
    """The inverse of `residuals_to`, up to half a turn."""
    sizes = boxes[..., 3:6]
    local = [residuals[..., :3] * sizes, residuals[..., 3:6].clamp(-3, 3).exp() * sizes, residuals[..., 6:]]
    return out_of_frame(torch.cat(local, dim=-1), boxes)
