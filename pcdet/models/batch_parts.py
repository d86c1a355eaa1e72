"""Takes a batch apart by frames. On a batch that is still on the host, nothing here waits for a device."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pcdet.models.batch import Batch
from pcdet.models.row_selection import Rows, RowSelection
from pcdet.structures.fields import Per
from pcdet.structures.geometry import Array

# The key whose first column gives the frame of each voxel, and of each point.
_FRAME_COLUMNS: dict[Per, str] = {"voxel": "voxel_coords", "point": "points"}


def frame_names(batch: Batch) -> list[str]:
    """Each frame's id, or its position in a batch without ids."""
    return [str(name) for name in batch.get("frame_id", range(batch["batch_size"]))]


def frame_sizes(batch: Batch) -> list[int]:
    """Each frame's voxels, or its points in a batch without voxels. With neither, every frame counts 1."""
    columns = _frame_columns(batch)
    if not columns:
        return [1] * batch["batch_size"]
    column = next(iter(columns.values()))
    return np.bincount(_as_array(column).astype(np.int64), minlength=batch["batch_size"]).tolist()


def size_unit(batch: Batch) -> str:
    """What `frame_sizes` counts, for messages."""
    return "voxels" if batch.get("voxel_coords") is not None else "points"


def without_empty_voxels(batch: Batch) -> Batch:
    """Drop the voxels that have no point. Our voxel step makes none, but one that pads to a fixed count does."""
    counts = batch.get("voxel_num_points")
    if counts is None or (_as_array(counts) > 0).all():
        return batch
    rows = {per: Rows(len(column)) for per, column in _frame_columns(batch).items()}
    rows["voxel"] = Rows(len(counts), kept=(counts > 0).nonzero()[:, 0])
    rows["frame"] = Rows(batch["batch_size"])
    selection = RowSelection(rows, batch.get("frame_id", ()), without_empty_voxels)
    return cast(Batch, selection.apply(batch))


def select_frames(batch: Batch, frames: Sequence[int], share: float = 1.0) -> Batch:
    """Cut a micro-batch out of a batch, which is not changed.

    Args:
        batch: Each key is cut as its declaration says, or if it has none, as `RowSelection` works out.
        frames: The positions of the frames to keep, ascending. They are numbered from 0 again.
        share: Thins the frames to this share of their voxels and of their points. The choice is random, but the same
            in every call.

    Returns:
        The micro-batch.

    Raises:
        ConfigError: If a key does not fit its declaration, or has none and could be cut in several ways.
    """
    batch_size = batch["batch_size"]
    if len(frames) == batch_size and share == 1:
        return batch

    kept_frames = torch.tensor(list(frames), dtype=torch.int64)
    new_numbers = torch.full((batch_size,), -1)
    new_numbers[kept_frames] = torch.arange(len(frames))

    rows: dict[Per, Rows] = {"frame": Rows(batch_size, kept_frames)}
    for per, column in _frame_columns(batch).items():
        of_kept_frames = Rows.of_frames(column, new_numbers)
        rows[per] = of_kept_frames.thinned(share)

    select_in_nested_batch = partial(select_frames, frames=frames, share=share)
    selection = RowSelection(rows, batch.get("frame_id", ()), select_in_nested_batch, new_numbers)
    return cast(Batch, selection.apply(batch) | {"batch_size": len(frames)})


def _frame_columns(batch: Mapping[str, Any]) -> dict[Per, Tensor]:
    """The frame of each voxel, and then of each point, as far as the batch has them."""
    return {per: batch[key][:, 0] for per, key in _FRAME_COLUMNS.items() if batch.get(key) is not None}


def _as_array(column: Tensor) -> Array:
    """For the little that every step looks at. torch would wake all its threads, which then spin beside the loader."""
    return column.detach().cpu().numpy()
