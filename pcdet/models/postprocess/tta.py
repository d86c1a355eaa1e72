"""Test-time augmentation: mirror images of a batch, whose predictions a head merges with the batch's own."""

import torch
from torch import Tensor
from torch.nn import functional

from pcdet.models.batch import Batch
from pcdet.models.layout import Layout
from pcdet.ops import voxelize
from pcdet.ops.transfers import constant


def mirrored(batch: Batch, signs: tuple[int, int], layout: Layout) -> Batch:
    """Mirror a batch's scans. The points are voxelised anew, since a cell's borders are not symmetric.

    Args:
        batch: Has `points` and `batch_size`.
        signs: The factors, 1 or -1, of x and y.
        layout: The layout of the detector's input.

    Returns:
        A batch with the mirrored points and their voxels, with cameras that follow them, and without labels.
    """
    points = batch["points"].clone()
    points[:, 1:3] *= constant(signs, like=points)
    result = from_points(points, batch["batch_size"], layout)
    if "camera_images" in batch:
        result["camera_images"] = batch["camera_images"]
        result["camera_projections"] = batch["camera_projections"] * constant((*signs, 1, 1), like=points)
    if "lifted_points" in batch:
        result["camera_calibrations"] = batch["camera_calibrations"]
        result["lifted_pixels"] = batch["lifted_pixels"]
        result["lifted_points"] = batch["lifted_points"].clone()
        result["lifted_points"][:, 1:3] *= constant(signs, like=points)
    return result


def from_points(points: Tensor, frames: int, layout: Layout) -> Batch:
    """Make a detector's input from points, on their device.

    Args:
        points: `[P, 1 + C]`: the frame, then x, y, z and the other features.
        frames: The batch size.
        layout: The layout of the detector's input, which says whether it takes voxels.

    Returns:
        A batch with the points, and with their voxels if the detector takes those.
    """
    batch: Batch = {"batch_size": frames, "points": points}
    if not layout.voxel_caps:
        return batch

    voxels = []
    coords = []
    counts = []
    for frame in range(frames):
        cloud = points[points[:, 0] == frame, 1:]
        voxelised = voxelize(cloud, layout.grid, *layout.voxel_caps)
        voxels.append(voxelised.points)
        coords.append(functional.pad(voxelised.coords, (1, 0), value=frame))
        counts.append(voxelised.counts)
    batch["voxels"] = torch.cat(voxels)
    batch["voxel_coords"] = torch.cat(coords)
    batch["voxel_num_points"] = torch.cat(counts)
    return batch
