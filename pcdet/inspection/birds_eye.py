"""A picture of frames from above, with their labels and detections."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcdet.geometry import Array, footprints
from pcdet.io.atomic import atomic_write

_BACKGROUND, _POINTS, _LABELS, _DETECTIONS = "#11151c", "#9aa5b1", "#3ddc84", "#ff8a3d"


class View(NamedTuple):
    title: str
    points: Array  # [N, 2 or more]
    labels: Array  # [M, 7]
    detections: Array  # [K, 7]
    scores: Array  # [K]


def draw_views(views: Sequence[View], point_range: Sequence[float], title: str, path: Path) -> None:
    """Side by side, with x pointing up. A line from a box's centre marks its front."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(6 * len(views), 6.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, view in zip(figure.subplots(1, len(views), squeeze=False)[0], views, strict=True):
        axes.scatter(view.points[:, 1], view.points[:, 0], s=0.6, c=_POINTS, linewidths=0)
        _draw_boxes(axes, view.labels, _LABELS, 2.4, "label")
        _draw_boxes(axes, view.detections, _DETECTIONS, 1.1, "detection")
        for (x, y, *_), score in zip(view.detections, view.scores, strict=True):
            axes.annotate(f"{score:.2f}", (y, x), (12, 8), textcoords="offset points", color=_DETECTIONS, size=8)
        limits = {"xlim": (point_range[4], point_range[1]), "ylim": (point_range[0], point_range[3])}
        axes.set(**limits, xlabel="y (m)", ylabel="x (m)", aspect="equal", facecolor=_BACKGROUND)
        axes.set_title(view.title, parse_math=False)
        axes.legend(loc="lower right")
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _draw_boxes(axes: Any, boxes: Array, colour: str, width: float, name: str) -> None:
    corners = footprints(boxes)
    front, gap = corners[:, [0, 3]].mean(1, keepdims=True), np.full((len(boxes), 1, 2), np.nan)
    x, y = np.concatenate([boxes[:, None, :2], front, corners, front, gap], axis=1).reshape(-1, 2).T
    axes.plot(y, x, color=colour, linewidth=width, label=name)
