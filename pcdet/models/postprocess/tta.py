"""Test-time augmentation: mirror images of a batch, whose predictions a head merges with the batch's own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pcdet.models.batch import Batch
from pcdet.models.layout import Layout
from pcdet.models.postprocess.selection import take
from pcdet.ops import voxelize
from pcdet.ops.transfers import constant
from pcdet.structures.geometry import wrap_angle

_SAME_OBJECT = 0.3  # the distance between two centres, as a share of the first box's mean side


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


def mirrored_boxes(boxes: Tensor, signs: tuple[int, int]) -> Tensor:
    """`[..., 7]` with x and y multiplied by `signs`, and the headings that go with that."""
    heading = boxes[..., 6:]
    heading = torch.atan2(signs[1] * heading.sin(), signs[0] * heading.cos())
    return torch.cat([boxes[..., :2] * constant(signs, like=boxes), boxes[..., 2:6], heading], dim=-1)


def average_over_views(views: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Average each box of the first view with the best one near it in each other view, weighted by their scores.

    A view that lacks the object gives it a score of 0. The first view decides which end of a box is the front.

    Args:
        views: Boxes `[B, K, 7]`, all in one coordinate frame, and their class scores `[B, K, classes]`. Padding has 0.

    Returns:
        The mean boxes and the mean scores, in the shapes of the first view.
    """
    (boxes, scores), *others = views
    is_box = scores.sum(2, keepdim=True) != 0
    reach = _SAME_OBJECT * boxes[..., 3:5].mean(2, keepdim=True)
    weighted_shifts = torch.zeros_like(boxes)
    for view in others:
        other_boxes, other_scores = (functional.pad(values, (0, 0, 0, 1)) for values in view)  # a view may have no row
        distances = (boxes[:, :, None, :2] - other_boxes[:, None, :, :2]).norm(dim=3)
        is_near = (distances <= reach) & is_box
        weights, partners = (is_near * other_scores.sum(2)[:, None]).max(2)
        shifts = take(other_boxes, partners) - boxes
        shifts = torch.cat([shifts[..., :6], wrap_angle(shifts[..., 6:], period=math.pi)], dim=2)
        weighted_shifts += weights[..., None] * shifts
        scores = scores + take(other_scores, partners) * (weights != 0)[..., None]
    return boxes + weighted_shifts / scores.sum(2, keepdim=True).clamp(min=1e-12), scores / len(views)
