"""The rays of a camera's feature map, and the bird's-eye cells that they pass through."""

from typing import NamedTuple

import torch
from torch import Tensor

from pcdet.models.fusion.projection import inverted


class Axis(NamedTuple):
    """Equal steps from `low` to `high`, in metres."""

    low: float
    high: float
    step: float

    @property
    def cells(self) -> int:
        """The number of steps."""
        return round((self.high - self.low) / self.step)


def make_frustum(image_size: tuple[int, int], feature_size: tuple[int, int], depths: Axis) -> Tensor:
    """`[D, h, w, 3]`: u, v and the depth of each point that a cell of the feature map is lifted to.

    As in OpenPCDet, the cells run from the image's first pixel to its last, and so are not at their centres.
    """
    depth = torch.arange(*depths, dtype=torch.float32)
    v = torch.linspace(0, image_size[0] - 1, feature_size[0])
    u = torch.linspace(0, image_size[1] - 1, feature_size[1])
    return torch.stack(torch.meshgrid(depth, v, u, indexing="ij"), dim=3).flip(3)


def frustum_cells(frustum: Tensor, projections: Tensor, axes: tuple[Axis, Axis, Axis]) -> Tensor:
    """Find the cell of every point of every camera's frustum.

    As in OpenPCDet, positions are truncated and not floored, so the first cell of each axis is twice as long.

    Args:
        frustum: `[D, h, w, 3]`.
        projections: `[B, cameras, 3, 4]`.
        axes: The grid along x, y and z.

    Returns:
        `[B, cameras, h, w, D]` int32: the number of the cell in a grid `[B, x, y, z]`, or -1.
    """
    u, v, depth = frustum.permute(3, 1, 2, 0)  # each [h, w, D]
    lidar_from_image = inverted(projections)[..., None, None, None]
    shape = (*projections.shape[:2], *depth.shape)
    frames = torch.arange(len(projections), dtype=torch.int32, device=frustum.device)
    cells = frames.view(-1, 1, 1, 1, 1).expand(shape).contiguous()
    is_inside = torch.ones_like(cells, dtype=torch.bool)
    for axis, row in zip(axes, lidar_from_image.unbind(2), strict=True):  # one at a time, for less memory
        by_u, by_v, by_depth, shift = row.unbind(2)
        directions = by_u * u[..., :1] + by_v * v[..., :1] + by_depth
        steps = (directions * depth).add_(shift - axis.low).div_(axis.step)
        is_inside &= (steps > -1) & (steps < axis.cells)
        cells.mul_(axis.cells).add_(steps.int())
    return cells.masked_fill_(~is_inside, -1)
