"""Mirror images of a batch, for testing with flips."""

import torch
from torch import Tensor

from pcdet.models.batch import Batch
from pcdet.models.component import Layout
from pcdet.ops import voxelize


def mirrored(batch: Batch, signs: tuple[int, int], layout: Layout) -> Batch:
    """With x and y multiplied by `signs`. The points are voxelised anew, since a cell's borders are not symmetric."""
    points = batch["points"].clone()
    points[:, 1:3] *= points.new_tensor(signs)
    return from_points(points, batch["batch_size"], layout)


def from_points(points: Tensor, frames: int, layout: Layout) -> Batch:
    """`points: [P, 1 + C]`, as in a batch."""
    batch: Batch = {"batch_size": frames, "points": points}
    if layout.voxel_caps:
        clouds = (points[points[:, 0] == frame, 1:] for frame in range(frames))
        parts = [voxelize(cloud, layout.grid, *layout.voxel_caps) for cloud in clouds]
        batch["voxels"] = torch.cat([own.points for own in parts])
        batch["voxel_coords"] = torch.cat([_numbered(own.coords, frame) for frame, own in enumerate(parts)])
        batch["voxel_num_points"] = torch.cat([own.counts for own in parts])
    return batch


def _numbered(coords: Tensor, frame: int) -> Tensor:
    return torch.nn.functional.pad(coords, (1, 0), value=frame)
