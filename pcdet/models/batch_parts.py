"""Takes a batch apart by frames. On a batch that is still on the host, nothing here waits for a device."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pcdet.models.batch import Batch

# A key whose first column is the frame, and the keys that share its rows.
_ROW_GROUPS = {"voxel_coords": ("voxels", "voxel_num_points", "voxel_features"), "points": ()}


def frame_names(batch: Batch) -> list[str]:
    return [str(name) for name in batch.get("frame_id", range(batch["batch_size"]))]


def frame_sizes(batch: Batch) -> list[int]:
    """Each frame's voxels, or its points in a batch without voxels. With neither, every frame counts 1."""
    for key in _ROW_GROUPS:
        if (rows := cast(dict[str, Any], batch).get(key)) is not None:
            return rows[:, 0].long().bincount(minlength=batch["batch_size"]).tolist()
    return [1] * batch["batch_size"]


def without_empty_voxels(batch: Batch) -> Batch:
    """Our voxeliser makes none, but one that pads to a fixed count does."""
    counts = batch.get("voxel_num_points")
    if counts is None or (counts > 0).all():
        return batch
    return cast(Batch, {**batch, **_take_rows(cast(dict[str, Any], batch), "voxel_coords", counts > 0)})


def select_frames(batch: Batch, frames: Sequence[int], share: float = 1.0) -> Batch:
    """The batch of these `frames` (ascending), with a fixed random `share` of their voxels and points.

    Any other list, array or tensor with one entry for each frame is cut to match.
    """
    size, values = batch["batch_size"], cast(dict[str, Any], batch)
    if len(frames) == size and share == 1:
        return batch
    part = {key: _take_frames(value, frames, size) for key, value in values.items()}
    for key in (key for key in _ROW_GROUPS if key in values):
        renumbered = torch.full((size,), -1)
        renumbered[list(frames)] = torch.arange(len(frames))
        owner = renumbered.to(values[key].device)[values[key][:, 0].long()]
        rows = (owner >= 0).nonzero()[:, 0]
        if share < 1:
            drawn = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
            rows = rows[drawn[: max(1, int(share * len(rows)))].sort().values.to(rows.device)]
        part |= _take_rows(values, key, rows)
        part[key][:, 0] = owner[rows]
    return cast(Batch, part | {"batch_size": len(frames)})


def _take_rows(values: dict[str, Any], key: str, rows: Tensor) -> dict[str, Tensor]:
    return {name: values[name][rows] for name in (key, *_ROW_GROUPS[key]) if name in values}


def _take_frames(value: Any, frames: Sequence[int], size: int) -> Any:
    if isinstance(value, list | tuple) and len(value) == size:
        return [value[frame] for frame in frames]
    return value[list(frames)] if isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (size,) else value
