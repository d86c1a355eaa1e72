"""Scenes to a batch."""

from collections.abc import Sequence

import numpy as np
import torch

from pcdet.datasets.scene import Scene
from pcdet.geometry import Array
from pcdet.models import Batch


def collate(scenes: Sequence[Scene], class_names: Sequence[str]) -> Batch:
    """`scenes` have been through a pipeline."""
    gt_boxes = np.zeros(
        (len(scenes), max(len(scene.boxes) for scene in scenes), scenes[0].boxes.shape[1] + 1), np.float32
    )
    for rows, scene in zip(gt_boxes, scenes, strict=True):
        rows[: len(scene.boxes), :-1] = scene.boxes
        rows[: len(scene.boxes), -1] = [class_names.index(name) + 1 for name in scene.names]
    batch: Batch = {
        "batch_size": len(scenes),
        "frame_id": [scene.frame_id for scene in scenes],
        "points": _numbered([scene.points for scene in scenes]),
        "gt_boxes": torch.from_numpy(gt_boxes),
    }
    if voxels := [scene.voxels for scene in scenes if scene.voxels is not None]:
        batch["voxels"] = torch.cat([own.points for own in voxels])
        batch["voxel_coords"] = _numbered([own.coords.numpy() for own in voxels])
        batch["voxel_num_points"] = torch.cat([own.counts for own in voxels])
    return batch


def _numbered(frames: Sequence[Array]) -> torch.Tensor:
    """All rows, with their frame's position as a first column."""
    rows = np.concatenate(frames)
    positions = np.arange(len(frames), dtype=rows.dtype).repeat([len(own) for own in frames])
    return torch.from_numpy(np.column_stack([positions, rows]))
