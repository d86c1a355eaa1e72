"""Stops a run at once when its data could only give AP 0."""

from collections import Counter

import numpy as np

from pcdet.datasets.loading.frame_dataset import FrameDataset
from pcdet.datasets.scene import finite_points, within
from pcdet.errors import DataError, raise_together
from pcdet.structures.geometry import Array

_PROBED_FRAMES = 50
_LEAST_USABLE = 0.1  # share of the probed frames


def check_scans(samples: FrameDataset) -> None:
    """Raise if nearly every frame is unreadable or has no point in the range."""
    source, bounds = samples.source, samples.pipeline.settings.point_cloud_range
    probed = np.random.default_rng(0).permutation(len(source))[:_PROBED_FRAMES].tolist()
    usable, errors, extremes = 0, [], []
    for index in probed:
        try:
            points = finite_points(source.points(index))
        except DataError as error:
            errors.append(error)
            continue
        usable += bool(within(source.scene(index, points).points, bounds).any())
        if usable > _LEAST_USABLE * len(probed):
            return
        extremes += [points[:, :3].min(0), points[:, :3].max(0)] if len(points) else []
    if 2 * len(errors) > len(probed):
        raise_together(errors)
    raise DataError(
        f"{len(probed) - usable} of {len(probed)} frames tried from {source.split} have no voxels"
        f"\n    POINT_CLOUD_RANGE: {describe_span(np.reshape(bounds, (2, 3)))}"
        f"\n    the points:        {describe_span(np.array(extremes))}",
        path=source.root,
        fix="make POINT_CLOUD_RANGE cover the points; if it does, check the calibration or set FOV_POINTS_ONLY false",
    )


def check_labels(samples: FrameDataset) -> None:
    """Raise if there is no box to learn from."""
    source, classes = samples.source, samples.pipeline.layout.class_names
    if not source.labelled:
        raise DataError(f"the split {source.split} has no labels", path=source.root, fix="train on another split")
    bounds, names, outside = samples.pipeline.settings.point_cloud_range, Counter[str](), []
    for index in range(len(source)):
        boxes, own_names = source.labels(index)
        wanted = boxes[np.isin(own_names, classes)]
        if within(wanted, bounds).any():
            return
        names.update(own_names.tolist())
        outside += list(wanted[:, :3])
    if outside:
        raise DataError(
            f"no box of {source.split} has its centre in the range"
            f"\n    POINT_CLOUD_RANGE: {describe_span(np.reshape(bounds, (2, 3)))}"
            f"\n    the boxes:         {describe_span(np.array(outside))}",
            path=source.root,
            fix="make POINT_CLOUD_RANGE cover the boxes",
        )
    found = ", ".join(f"{name} ({count})" for name, count in names.most_common(10)) or "no objects"
    problem = f"no label of {source.split} is one of CLASS_NAMES {list(classes)}; they have {found}"
    raise DataError(problem, path=source.root, fix="spell CLASS_NAMES as the labels do")


def describe_span(xyz: Array) -> str:
    if len(xyz) == 0:
        return "none"
    return ", ".join(
        f"{axis} {low:.6g} to {high:.6g}" for axis, low, high in zip("xyz", xyz.min(0), xyz.max(0), strict=True)
    )
