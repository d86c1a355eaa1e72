"""Scenes to a batch."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from pcdet.datasets.scene import Scene
from pcdet.geometry import Array
from pcdet.models import Batch


def collate(scenes: Iterable[Scene], class_names: Sequence[str]) -> Batch:
    """`scenes` have been through a pipeline. If nothing else holds them, each is freed as it is copied."""
    scenes = list(scenes)
    batch: Batch = {
        "batch_size": len(scenes),
        "frame_id": [scene.frame_id for scene in scenes],
        "gt_boxes": torch.from_numpy(padded([scene.boxes_with_classes(class_names) for scene in scenes])),
    }
    if cameras := [scene.image_from_lidar for scene in scenes if scene.image_from_lidar is not None]:
        batch["image_from_lidar"] = torch.from_numpy(np.array(cameras, np.float32))
    points, voxels = [scene.points for scene in scenes], [scene.voxels for scene in scenes if scene.voxels is not None]
    del scenes
    batch["points"] = torch.from_numpy(numbered(points))
    if voxels:
        batch["voxel_coords"] = torch.from_numpy(numbered([own.coords.numpy() for own in voxels]))
        batch["voxel_num_points"] = torch.cat([own.counts for own in voxels])
        batch["voxels"] = voxels[0].points.new_empty(len(batch["voxel_coords"]), *voxels[0].points.shape[1:])
        for rows in batch["voxels"].split([len(own.points) for own in voxels]):
            rows.copy_(voxels.pop(0).points)
    return batch


def numbered(frames: list[Array]) -> Array:
    """All rows, with their frame's position as a first column. The list is used up."""
    ends = np.cumsum([len(own) for own in frames])
    rows = np.empty((ends[-1], 1 + frames[0].shape[1]), np.result_type(*frames))
    for number, target in enumerate(np.split(rows, ends[:-1])):
        target[:, 0], target[:, 1:] = number, frames.pop(0)
    return rows


def padded(frames: Sequence[Array]) -> Array:
    """float32 `[B, most rows, C]`, filled up with zeros."""
    stacked = np.zeros((len(frames), *np.max([own.shape for own in frames], axis=0)), np.float32)
    for rows, own in zip(stacked, frames, strict=True):
        rows[: len(own), : own.shape[1]] = own
    return stacked
