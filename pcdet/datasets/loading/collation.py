"""Joins scenes into a batch, each field as its declaration says.

All copying is done by numpy: collation runs on a loader's thread, where torch would start a thread pool of its own.
"""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch

from pcdet.datasets.scene import Scene, has_images
from pcdet.errors import DataError
from pcdet.models import Batch
from pcdet.models.inputs import ModelInputs
from pcdet.models.vfe.mean import average_voxels
from pcdet.structures import Camera
from pcdet.structures.fields import FieldDeclaration, declaration_of
from pcdet.structures.geometry import Array

Frame = dict[str, Any]  # what one scene adds to a batch, under the batch's keys
Allocator = Callable[[tuple[int, ...], np.dtype], Array]  # like `np.empty`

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
    return join_frames([as_frame(scene, class_names, ModelInputs()) for scene in scenes])


def as_frame(scene: Scene, class_names: Sequence[str], inputs: ModelInputs) -> Frame:
    """What one scene adds to a batch, less the large arrays that the model does not read."""
    frame: Frame = {
        "frame_id": scene.frame_id,
        "gt_boxes": scene.boxes_with_classes(class_names).astype(np.float32, copy=False),
    }
    if scene.image_from_lidar is not None:
        frame["image_from_lidar"] = np.asarray(scene.image_from_lidar, np.float32)
    if inputs.images and has_images(scene):
        frame.update(camera_arrays(scene.cameras))
    has_point_fields = any(declaration_of(name).per == "point" for name in scene.fields)
    if inputs.points or has_point_fields or scene.voxels is None:  # splitting a batch finds those rows by `points`
        frame["points"] = scene.points
    if scene.voxels is not None:
        voxels = scene.voxels
        if inputs.averaged_voxels is None:
            frame["voxels"] = voxels.points.numpy()
        else:
            frame["voxel_features"] = average_voxels(voxels.points, voxels.counts, inputs.averaged_voxels).numpy()
        frame["voxel_coords"] = voxels.coords.numpy()
        frame["voxel_num_points"] = voxels.counts.numpy()
    frame.update(scene.fields)
    return frame


def camera_arrays(cameras: Sequence[Camera]) -> Frame:
    """What a frame's cameras add to a batch, once their images have been read."""
    images = [np.asarray(camera.image) for camera in cameras]
    if len({image.shape for image in images}) > 1:
        raise DataError("a frame's images differ in size", fix="add a DATA_CONFIG.CAMERA_CONFIG, which fits them")
    arrays = {
        "camera_images": np.stack(images),
        "camera_projections": np.array([camera.image_from_lidar for camera in cameras], np.float32),
    }
    lifted = [camera.lifted for camera in cameras if camera.lifted is not None]
    if len(lifted) == len(cameras):
        arrays["camera_calibrations"] = np.array([part.calibration for part in lifted], np.float32)
        arrays["lifted_points"] = np.concatenate([part.points for part in lifted])
        arrays["lifted_pixels"] = with_frame_column([part.pixels for part in lifted])  # that column is the camera
    return arrays


def join_frames(frames: Sequence[Frame], allocate: Allocator = np.empty) -> Batch:
    """The rest of `collate`. The arrays of points, voxels and images lie in memory from `allocate`."""
    if not frames:
        raise ValueError("a batch needs at least one scene")
    frames = [frame.copy() for frame in frames]
    if not all("image_from_lidar" in frame for frame in frames):  # a model that needs a camera says so
        for frame in frames:
            frame.pop("image_from_lidar", None)
    _check_same_fields(frames)

    batch: dict[str, Any] = {"batch_size": len(frames), "frame_id": [frame.pop("frame_id") for frame in frames]}
    for name in frames[0]:
        joined = _join(declaration_of(name), [frame[name] for frame in frames], allocate)
        if isinstance(joined, np.ndarray) and joined.dtype.kind in _TENSOR_KINDS:
            batch[name] = torch.from_numpy(joined)
        else:
            batch[name] = joined
    return cast(Batch, batch)


def with_frame_column(frames: Sequence[Array], allocate: Allocator = np.empty) -> Array:
    """Concatenate each frame's `[rows, C]` into `[all rows, 1 + C]`, whose first column is the frame's position."""
    sizes = [len(frame) for frame in frames]
    rows = allocate((sum(sizes), 1 + frames[0].shape[1]), np.result_type(*frames))
    parts = np.split(rows, np.cumsum(sizes)[:-1])
    for position, (part, frame) in enumerate(zip(parts, frames, strict=True)):
        part[:, 0] = position
        for column, values in enumerate(frame.T, start=1):  # numpy is slow at copying many short rows
            part[:, column] = values
    return rows


def padded(frames: Sequence[Array]) -> Array:
    """Stack each frame's `[rows, C]` into float32 `[B, most rows, C]`, filled up with zeros."""
    return _copy_into(np.zeros(_padded_shape(frames), np.float32), frames)


def _check_same_fields(frames: Sequence[Frame]) -> None:
    first = frames[0]
    for frame in frames[1:]:
        differing = sorted(first.keys() ^ frame.keys())
        if differing:
            raise DataError(
                f"only one of the frames {first['frame_id']} and {frame['frame_id']} has {', '.join(differing)}",
                fix="give every frame the same fields",
            )


def _join(field: FieldDeclaration, frames: list[Any], allocate: Allocator) -> Array | list[Any]:
    """One field's values for the whole batch."""
    if field.frame_column:
        return _join_with_frame_column(field, frames, allocate)
    if field.per == "frame":
        return _stack(field, frames)
    samples = _frames_with_rows(field, frames)
    if field.per in ("point", "voxel"):
        return _concatenate(samples, allocate)
    if field.name == "camera_images" and len({frame.shape for frame in frames}) == 1:
        return _concatenate([frame[None] for frame in frames], allocate)
    return _pad(field, frames, samples)


def _concatenate(frames: list[Array], allocate: Allocator) -> Array:
    shape = (sum(map(len, frames)), *frames[0].shape[1:])
    return np.concatenate(frames, out=allocate(shape, np.result_type(*frames)))


def _join_with_frame_column(field: FieldDeclaration, frames: list[Array], allocate: Allocator) -> Array:
    if any(np.ndim(frame) != 2 for frame in frames):
        raise DataError(f"the field `{field.name}` has a frame column", fix="give it the shape [rows, C] in a scene")
    _check_same_shape(field, [frame.shape[1:] for frame in frames])
    return with_frame_column(frames, allocate)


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
