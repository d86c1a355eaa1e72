"""Stops a run at once when its data could only give AP 0. On sound data it reads only a few frames."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pcdet.datasets import Source
from pcdet.datasets.loading.frame_dataset import FrameDataset
from pcdet.datasets.scene import finite_points, within
from pcdet.errors import DataError, raise_together
from pcdet.structures.geometry import Array

_PROBED_FRAMES = 50
_MIN_USABLE_SHARE = 0.1  # of the probed frames


def check_scans(samples: FrameDataset) -> None:
    """Raise a `DataError` if nearly every frame is unreadable, or has no point in the range."""
    source = samples.source
    point_range = samples.pipeline.settings.point_cloud_range
    probed = np.random.default_rng(0).permutation(len(source))[:_PROBED_FRAMES].tolist()

    num_usable = 0
    readable = []
    errors = []
    for index in probed:
        try:
            scene = source.load(index)
        except DataError as error:
            errors.append(error)
            continue
        readable.append(index)
        if within(scene.points, point_range).any():
            num_usable += 1
        if num_usable > _MIN_USABLE_SHARE * len(probed):
            return

    if 2 * len(errors) > len(probed):
        raise_together(errors)
    raise DataError(
        f"{len(probed) - num_usable} of {len(probed)} frames tried from {source.split} have no voxels"
        f"\n    POINT_CLOUD_RANGE: {describe_range(point_range)}"
        f"\n    the points:        {_describe_stored_points(source, readable)}",
        path=source.root,
        fix="make POINT_CLOUD_RANGE cover the points; if it does, check the calibration or set FOV_POINTS_ONLY false",
    )


def _describe_stored_points(source: Source, indices: Sequence[int]) -> str:
    """Where the frames' points are before they are cut to a field of view, which may be what leaves none."""
    corners = []
    for index in indices:
        xyz = finite_points(source.points(index))[:, :3]
        if len(xyz):
            corners += [xyz.min(0), xyz.max(0)]
    return describe_span(np.array(corners))


def check_labels(samples: FrameDataset) -> None:
    """Raise a `DataError` if there is no box to learn from."""
    source = samples.source
    if not source.labelled:
        raise DataError(f"the split {source.split} has no labels", path=source.root, fix="train on another split")

    class_names = samples.pipeline.layout.class_names
    point_range = samples.pipeline.settings.point_cloud_range
    name_counts = Counter[str]()
    centres_outside: list[Array] = []
    for index in range(len(source)):
        boxes, names = source.load_labels(index)
        gt_boxes = boxes[np.isin(names, class_names)]
        if within(gt_boxes, point_range).any():
            return
        name_counts.update(names.tolist())
        centres_outside.extend(gt_boxes[:, :3])

    if centres_outside:
        raise DataError(
            f"no box of {source.split} has its centre in the range"
            f"\n    POINT_CLOUD_RANGE: {describe_range(point_range)}"
            f"\n    the boxes:         {describe_span(np.array(centres_outside))}",
            path=source.root,
            fix="make POINT_CLOUD_RANGE cover the boxes",
        )
    listed = ", ".join(f"{name} ({count})" for name, count in name_counts.most_common(10)) or "no objects"
    problem = f"no label of {source.split} is one of CLASS_NAMES {list(class_names)}; they have {listed}"
    raise DataError(problem, path=source.root, fix="spell CLASS_NAMES as the labels do")


def describe_span(xyz: Array) -> str:
    """Where some points `[N, 3]` are, as in `x 0 to 70.4, y -40 to 40, z -3 to 1`."""
    if len(xyz) == 0:
        return "none"
    ends = zip("xyz", xyz.min(0), xyz.max(0), strict=True)
    return ", ".join(f"{axis} {low:.6g} to {high:.6g}" for axis, low, high in ends)


def describe_range(point_range: Sequence[float]) -> str:
    """A POINT_CLOUD_RANGE in the same words."""
    return describe_span(np.reshape(point_range, (2, 3)))
