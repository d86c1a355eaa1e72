"""Pictures of frames from above and from the side, with their labels and detections. They need no display."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcdet.io.atomic import atomic_write
from pcdet.structures.boxes import FrameBoxes
from pcdet.structures.geometry import Array, footprints

LABEL_COLOUR, DETECTION_COLOUR = "#3ddc84", "#ff8a3d"
NO_BOXES = FrameBoxes(np.zeros((0, 7)), np.zeros(0, str), np.zeros(0))
_BACKGROUND, _POINTS = "#11151c", "#9aa5b1"
_MOST_POINTS, _MOST_CAPTIONS = 150_000, 60


class View(NamedTuple):
    title: str
    points: Array  # [N, 3 or more]
    labels: FrameBoxes = NO_BOXES
    detections: FrameBoxes = NO_BOXES


def captions(found: FrameBoxes) -> list[str]:
    if found.scores is None:
        return found.names.tolist()
    return [f"{name} {score:.2f}" for name, score in zip(found.names, found.scores, strict=True)]


def draw_views(views: Sequence[View], point_range: Sequence[float] | None, title: str, path: Path) -> None:
    """Side by side, with x pointing up. A line from a box's centre marks its front."""
    from matplotlib.figure import Figure  # slow to import

    extents = [np.reshape(point_range, (2, 3)) if point_range else _extent(view) for view in views]
    width, (along_x, along_y, _) = 10 if len(views) == 1 else 6, extents[0][1] - extents[0][0]
    height = (width - 0.7) * np.clip(along_x / along_y, 0.3, 1.4)  # inches
    figure = Figure(figsize=(width * len(views), height + 2.3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    grid = figure.subplots(2, len(views), squeeze=False, height_ratios=(height, 1))
    for above, side, view, (low, high) in zip(*grid, views, extents, strict=True):
        points = view.points[:: 1 + len(view.points) // _MOST_POINTS, :3]
        points = points[((points[:, :2] >= low[:2]) & (points[:, :2] <= high[:2])).all(1)]
        for axes, vertical in ((above, 0), (side, 2)):
            axes.plot(points[:, 1], points[:, vertical], ".", color=_POINTS, markersize=1.3, markeredgewidth=0)
            margin = 0.15 * (high[2] - low[2]) * (axes is side)
            limits = {"xlim": (high[1], low[1]), "ylim": (low[vertical] - margin, high[vertical] + margin)}
            axes.set(**limits, ylabel=f"{'xyz'[vertical]} (m)", facecolor=_BACKGROUND)
        _draw_boxes(above, side, view.labels, LABEL_COLOUR, "label")
        _draw_boxes(above, side, view.detections, DETECTION_COLOUR, "detection")
        above.set_title(view.title, parse_math=False)
        above.set_aspect("equal")
        if len(view.labels.boxes) and len(view.detections.boxes):
            above.legend(loc="lower right")
        side.set_xlabel("y (m)")
    with atomic_write(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class name in a script that the font lacks
        figure.savefig(file, format="png", dpi=110)


def _extent(view: View) -> Array:
    """Nearly all points, and every box."""
    finite = view.points[np.isfinite(view.points[:, :3]).all(1), :3]
    boxes = np.concatenate([view.labels.boxes[:, :7], view.detections.boxes[:, :7]])
    reach = boxes[:, [3, 3, 5]] / 2
    known = [
        np.quantile(finite, [0.005, 0.995], axis=0) if len(finite) else finite,
        boxes[:, :3] - reach,
        boxes[:, :3] + reach,
    ]
    ends = np.concatenate(known) if len(finite) or len(boxes) else np.zeros((1, 3))
    margin = (0.03 * np.ptp(ends, axis=0)).clip(min=0.05)
    return np.array([ends.min(0) - margin, ends.max(0) + margin])


def _draw_boxes(above: Any, side: Any, found: FrameBoxes, colour: str, kind: str) -> None:
    boxes, is_label = found.boxes, kind == "label"
    corners, style = footprints(boxes), {"color": colour, "linewidth": 1.8 if is_label else 1.0}
    front, gap = corners[:, [0, 3]].mean(1, keepdims=True), np.full((len(boxes), 1, 2), np.nan)
    x, y = np.concatenate([boxes[:, None, :2], front, corners, front, gap], axis=1).reshape(-1, 2).T
    above.plot(y, x, label=kind, **style)

    ends = np.column_stack([corners[..., 1].min(1), corners[..., 1].max(1), gap[:, 0, 0]])[:, [0, 1, 1, 0, 0, 2]]
    side.plot(ends.ravel(), (boxes[:, 2:3] + boxes[:, 5:6] * [-0.5, -0.5, 0.5, 0.5, -0.5, 0]).ravel(), **style)
    for (x, y, *_), text in list(zip(boxes, captions(found), strict=True))[:_MOST_CAPTIONS]:
        offset = (8, -12 if is_label else 8)
        above.annotate(
            text, (y, x), offset, textcoords="offset points", color=colour, size=7, parse_math=False, in_layout=False
        )
