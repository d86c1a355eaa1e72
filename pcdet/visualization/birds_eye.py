"""Pictures of frames from above and from the side, with their labels and detections. They need no display."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pcdet.console import log
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array, footprints
from pcdet.visualization.camera_pictures import draw_cameras
from pcdet.visualization.view import (
    DETECTION_COLOUR,
    LABEL_COLOUR,
    POINT_COLOUR,
    View,
    captions,
    printable,
    save_figure,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BACKGROUND_COLOUR = "#11151c"
_MAX_POINTS = 150_000
_MAX_CAPTIONS = 60


class _BoxStyle(NamedTuple):
    legend: str
    colour: str
    line_width: float
    caption_offset: tuple[int, int]  # in typographic points, so that a label's caption and its detection's are apart


_LABEL_STYLE = _BoxStyle("label", LABEL_COLOUR, 1.8, (8, -12))
_DETECTION_STYLE = _BoxStyle("detection", DETECTION_COLOUR, 1.0, (8, 8))


def draw_views(views: Sequence[View], point_range: Sequence[float] | None, title: str, path: Path) -> None:
    """Draw frames side by side, with x pointing up. A line from a box's centre marks its front.

    Args:
        views: At least one frame.
        point_range: The lowest x, y and z to show, then the highest, in metres. None fits each panel to its frame.
        title: Goes above the panels.
        path: The PNG file to write. Camera images go into a second one beside it.
    """
    from matplotlib.figure import Figure  # slow to import

    extents = [_extent(view, point_range) for view in views]
    width, height = _panel_inches(extents[0], len(views))
    figure = Figure(figsize=(width * len(views), height + 2.3), layout="constrained")
    figure.suptitle(printable(title), parse_math=False)
    top_row, bottom_row = figure.subplots(2, len(views), squeeze=False, height_ratios=(height, 1))
    for above, side, view, extent in zip(top_row, bottom_row, views, extents, strict=True):
        _draw_view(above, side, view, extent)
    save_figure(figure, path)
    if images := draw_cameras(views, path):
        log.info(f"The camera images are in {images}")


def _extent(view: View, point_range: Sequence[float] | None) -> Array:
    """`[2, 3]`: the corners of the range, or else of a region that holds nearly all points, and every box."""
    if point_range:
        return np.reshape(point_range, (2, 3))

    corners = []
    xyz = view.finite_xyz()
    if len(xyz):
        corners.append(np.quantile(xyz, [0.005, 0.995], axis=0))
    boxes = np.concatenate([view.labels.boxes[:, :7], view.detections.boxes[:, :7]])
    if len(boxes):
        half_sizes = boxes[:, [3, 3, 5]] / 2  # the length along both x and y, whatever the heading
        corners.append(boxes[:, :3] - half_sizes)
        corners.append(boxes[:, :3] + half_sizes)
    if not corners:
        corners.append(np.zeros((1, 3)))

    covered = np.concatenate(corners)
    margin = (0.03 * np.ptp(covered, axis=0)).clip(min=0.05)
    return np.array([covered.min(0) - margin, covered.max(0) + margin])


def _panel_inches(extent: Array, num_views: int) -> tuple[float, float]:
    """The width of a frame's panels, and the height of its view from above."""
    width = 6
    if num_views == 1:
        width = 10
    along_x, along_y, _ = extent[1] - extent[0]
    height = (width - 0.7) * np.clip(along_x / along_y, 0.3, 1.4)
    return width, height


def _draw_view(above: "Axes", side: "Axes", view: View, extent: Array) -> None:
    """Both panels have y running from right to left, as it does for someone who looks along x."""
    low, high = extent
    stride = 1 + len(view.points) // _MAX_POINTS
    xyz = view.points[::stride, :3]
    is_shown = ((xyz[:, :2] >= low[:2]) & (xyz[:, :2] <= high[:2])).all(1)
    x, y, z = xyz[is_shown].T

    z_margin = 0.15 * (high[2] - low[2])
    _draw_points(above, y, x)
    _draw_points(side, y, z)
    above.set(xlim=(high[1], low[1]), ylim=(low[0], high[0]), ylabel="x (m)")
    side.set(xlim=(high[1], low[1]), ylim=(low[2] - z_margin, high[2] + z_margin), xlabel="y (m)", ylabel="z (m)")

    for boxes, style in ((view.labels, _LABEL_STYLE), (view.detections, _DETECTION_STYLE)):
        _draw_from_above(above, boxes, style)
        _draw_from_the_side(side, boxes, style)
    above.set_title(printable(view.title), parse_math=False)
    above.set_aspect("equal")
    if len(view.labels) and len(view.detections):
        above.legend(loc="lower right")


def _draw_points(axes: "Axes", horizontal: Array, vertical: Array) -> None:
    axes.plot(horizontal, vertical, ".", color=POINT_COLOUR, markersize=1.3, markeredgewidth=0)
    axes.set_facecolor(_BACKGROUND_COLOUR)


def _draw_from_above(axes: "Axes", boxes: Boxes[Array], style: _BoxStyle) -> None:
    """All boxes are one line, which a NaN breaks after each."""
    centres = boxes.boxes[:, None, :2]
    corners = footprints(boxes.boxes)
    fronts = corners[:, [0, 3]].mean(1, keepdims=True)
    breaks = np.full((len(boxes), 1, 2), np.nan)
    x, y = np.concatenate([centres, fronts, corners, fronts, breaks], axis=1).reshape(-1, 2).T
    axes.plot(y, x, label=style.legend, color=style.colour, linewidth=style.line_width)

    captioned = boxes[:_MAX_CAPTIONS]
    for box, caption in zip(captioned.boxes, captions(captioned), strict=True):
        axes.annotate(
            caption,
            (box[1], box[0]),
            style.caption_offset,
            textcoords="offset points",
            color=style.colour,
            size=7,
            parse_math=False,
            in_layout=False,
        )


def _draw_from_the_side(axes: "Axes", boxes: Boxes[Array], style: _BoxStyle) -> None:
    """Each box is the rectangle that it covers in y and z."""
    corner_ys = footprints(boxes.boxes)[..., 1]
    right = corner_ys.min(1)
    left = corner_ys.max(1)
    bottom = boxes.boxes[:, 2] - boxes.boxes[:, 5] / 2
    top = boxes.boxes[:, 2] + boxes.boxes[:, 5] / 2
    breaks = np.full(len(boxes), np.nan)
    y = np.column_stack([right, left, left, right, right, breaks])
    z = np.column_stack([bottom, bottom, top, top, bottom, breaks])
    axes.plot(y.ravel(), z.ravel(), color=style.colour, linewidth=style.line_width)
