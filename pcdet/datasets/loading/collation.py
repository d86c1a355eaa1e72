"""Scenes to a batch."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from pcdet.datasets.scene import Scene
from pcdet.models import Batch
from pcdet.structures.geometry import Array


def collate(scenes: Iterable[Scene], class_names: Sequence[str]) -> Batch:
    """`scenes` have been through a pipeline. It copies with numpy: on a loader's thread, torch would start a pool."""
    scenes = list(scenes)
    batch: Batch = {
        "batch_size": len(scenes),
        "frame_id": [scene.frame_id for scene in scenes],
        "gt_boxes": torch.from_numpy(padded([scene.boxes_with_classes(class_names) for scene in scenes])),
    }
    if cameras := [scene.image_from_lidar for scene in scenes if scene.image_from_lidar is not None]:
        batch["image_from_lidar"] = torch.from_numpy(np.array(cameras, np.float32))
    batch["points"] = torch.from_numpy(numbered([scene.points for scene in scenes]))
    if voxels := [scene.voxels for scene in scenes if scene.voxels is not None]:
        points, coords, counts = ([own.numpy() for own in field] for field in zip(*voxels, strict=True))
        batch["voxels"] = torch.from_numpy(np.concatenate(points))
        batch["voxel_coords"] = torch.from_numpy(numbered(coords))
        batch["voxel_num_points"] = torch.from_numpy(np.concatenate(counts))
    return batch


def numbered(frames: Sequence[Array]) -> Array:
    """All rows, with their frame's position as a first column."""
    sizes = [len(own) for own in frames]
    rows = np.empty((sum(sizes), 1 + frames[0].shape[1]), np.result_type(*frames))
    rows[:, 0] = np.arange(len(frames), dtype=rows.dtype).repeat(sizes)
    np.concatenate(frames, out=rows[:, 1:])
    return rows


def padded(frames: Sequence[Array]) -> Array:
    """float32 `[B, most rows, C]`, filled up with zeros."""
    stacked = np.zeros((len(frames), *np.max([own.shape for own in frames], axis=0)), np.float32)
    for rows, own in zip(stacked, frames, strict=True):
        rows[: len(own), : own.shape[1]] = own
    return stacked
