"""Joins scenes into a batch, each field as its declaration says.

All copying is done by numpy: collation runs on a loader's thread, where torch would start a thread pool of its own.
"""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch

from pcdet.datasets.scene import Scene
from pcdet.errors import DataError
from pcdet.models import Batch
from pcdet.structures.fields import FieldDeclaration, declaration_of
from pcdet.structures.geometry import Array

_TENSOR_KINDS = "biufc"  # of numpy's types, those that torch has too


def collate(scenes: Iterable[Scene], class_names: Sequence[str]) -> Batch:
    """Join scenes into a batch on the host.

    Args:
        scenes: At least one, each as a `Pipeline` returned it.
        class_names: The classes, whose order gives the last column of `gt_boxes`.

    Returns:
        The batch. It has the scenes' extra fields under their names, laid out as `pcdet.structures.declare_field`
        describes. Arrays of numbers become tensors, and arrays of text stay arrays. `image_from_lidar` is there if
        every scene has one.

    Raises:
        DataError: If only some scenes have a field, or its shapes do not fit together.
    """
    frames = [_batch_values(scene, class_names) for scene in scenes]
    if not frames:
        raise ValueError("a batch needs at least one scene")
    if not all("image_from_lidar" in frame for frame in frames):  # a model that needs a camera says so
        for frame in frames:
            frame.pop("image_from_lidar", None)
    _check_same_fields(frames)

    batch: dict[str, Any] = {"batch_size": len(frames), "frame_id": [frame.pop("frame_id") for frame in frames]}
    for name in frames[0]:
        joined = _join(declaration_of(name), [frame[name] for frame in frames])
        if isinstance(joined, np.ndarray) and joined.dtype.kind in _TENSOR_KINDS:
            batch[name] = torch.from_numpy(joined)
        else:
            batch[name] = joined
    return cast(Batch, batch)


def with_frame_column(frames: Sequence[Array]) -> Array:
    """Concatenate each frame's `[rows, C]` into `[all rows, 1 + C]`, whose first column is the frame's position."""
    sizes = [len(frame) for frame in frames]
    rows = np.empty((sum(sizes), 1 + frames[0].shape[1]), np.result_type(*frames))
    rows[:, 0] = np.arange(len(frames), dtype=rows.dtype).repeat(sizes)
    np.concatenate(frames, out=rows[:, 1:])
    return rows


def padded(frames: Sequence[Array]) -> Array:
    """Stack each frame's `[rows, C]` into float32 `[B, most rows, C]`, filled up with zeros."""
    return _copy_into(np.zeros(_padded_shape(frames), np.float32), frames)


def _batch_values(scene: Scene, class_names: Sequence[str]) -> dict[str, Any]:
    """What one scene adds to a batch, under the batch's keys."""
    values = {
        "frame_id": scene.frame_id,
        "gt_boxes": scene.boxes_with_classes(class_names).astype(np.float32, copy=False),
    }
    if scene.image_from_lidar is not None:
        values["image_from_lidar"] = np.asarray(scene.image_from_lidar, np.float32)
    values["points"] = scene.points
    if scene.voxels is not None:
        values["voxels"] = scene.voxels.points.numpy()
        values["voxel_coords"] = scene.voxels.coords.numpy()
        values["voxel_num_points"] = scene.voxels.counts.numpy()
    values.update(scene.fields)
    return values


def _check_same_fields(frames: Sequence[dict[str, Any]]) -> None:
    first = frames[0]
    for frame in frames[1:]:
        differing = sorted(first.keys() ^ frame.keys())
        if differing:
            raise DataError(
                f"only one of the frames {first['frame_id']} and {frame['frame_id']} has {', '.join(differing)}",
                fix="give every frame the same fields",
            )


def _join(field: FieldDeclaration, frames: list[Any]) -> Array | list[Any]:
    """One field's values for the whole batch."""
    if field.frame_column:
        return _join_with_frame_column(field, frames)
    if field.per == "frame":
        return _stack(field, frames)
    samples = _frames_with_rows(field, frames)
    if field.per in ("point", "voxel"):
        return np.concatenate(samples)
    return _pad(field, frames, samples)


def _join_with_frame_column(field: FieldDeclaration, frames: list[Array]) -> Array:
    if any(np.ndim(frame) != 2 for frame in frames):
        raise DataError(f"the field `{field.name}` has a frame column", fix="give it the shape [rows, C] in a scene")
    _check_same_shape(field, [frame.shape[1:] for frame in frames])
    return with_frame_column(frames)


def _stack(field: FieldDeclaration, frames: list[Any]) -> Array | list[Any]:
    """`[B, ...]` for numbers and arrays. Anything else stays a list."""
    if not all(isinstance(frame, np.ndarray | np.bool_ | numbers.Number) for frame in frames):
        return frames
    _check_same_shape(field, [np.shape(frame) for frame in frames])
    return np.stack(frames)


def _pad(field: FieldDeclaration, frames: list[Array], samples: list[Array]) -> Array:
    """`[B, most rows, ...]`, with the type and the other axes of `samples`."""
    shape = (len(frames), *_padded_shape(samples)[1:])
    dtype = np.result_type(*samples)
    lacks_cameras = field.per == "camera" and any(len(frame) < shape[1] for frame in frames)
    if field.fill is None and not lacks_cameras:
        return _copy_into(np.zeros(shape, dtype), frames)
    return _copy_into(field.filled(shape, dtype, "some frames of a batch lack cameras that others have"), frames)


def _frames_with_rows(field: FieldDeclaration, frames: list[Array]) -> list[Array]:
    """The frames that decide a field's type and shape. An empty one does not: `np.array([])` is float64."""
    samples = [frame for frame in frames if len(frame)]
    _check_same_shape(field, [frame.shape[1:] for frame in samples])
    return samples or frames


def _check_same_shape(field: FieldDeclaration, shapes: list[tuple[int, ...]]) -> None:
    if len(set(shapes)) > 1:
        raise DataError(
            f"the field `{field.name}` has different shapes for each {field.per} of a batch: {sorted(set(shapes))}",
            fix="pad or resize it in a processor",
        )


def _padded_shape(frames: Sequence[Array]) -> tuple[int, ...]:
    largest = np.max([frame.shape for frame in frames], axis=0)
    return (len(frames), *largest)


def _copy_into(stacked: Array, frames: Sequence[Array]) -> Array:
    """Write each frame to the start of its entry of `stacked`."""
    for target, frame in zip(stacked, frames, strict=True):
        if len(frame):
            target[tuple(slice(length) for length in frame.shape)] = frame
    return stacked
