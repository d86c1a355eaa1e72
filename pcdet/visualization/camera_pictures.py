"""Pictures of a frame's camera images, with its points and boxes drawn on them. A wrong calibration shows at once."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pcdet.errors import DataError
from pcdet.io.images import read_image
from pcdet.structures import Boxes, Camera
from pcdet.structures.cameras import inside_image
from pcdet.structures.geometry import Array, footprints
from pcdet.visualization.view import DETECTION_COLOUR, LABEL_COLOUR, View, captions, printable, save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS = 3
_PANEL_INCHES = 6
_MAX_POINTS = 20_000  # in one image
_FARTHEST = 50  # metres; the end of the colour scale
_NEAREST = 0.1  # metres; a box's edges are cut off there
# Pairs of corners: the bottom, the top, the uprights, and a cross on the front.
_EDGES = np.array([0, 1, 1, 2, 2, 3, 3, 0, 4, 5, 5, 6, 6, 7, 7, 4, 0, 4, 1, 5, 2, 6, 3, 7, 0, 7, 3, 4]).reshape(-1, 2)


def draw_cameras(views: Sequence[View], path: Path) -> Path | None:
    """Draw each image of these frames. Points are coloured by their depth, and a cross marks a box's front.

    Args:
        views: The frames.
        path: The file of their bird's-eye picture. This one goes beside it, with `_cameras` added to the name.

    Returns:
        The file, or None if no camera has an image.
    """
    panels = []
    for view in views:
        panels += [(view, camera, _image_of(camera)) for camera in view.cameras if camera.image is not None]
    if not panels:
        return None
    from matplotlib.figure import Figure  # slow to import

    columns = min(_COLUMNS, max(len(view.cameras) for view in views))
    rows = math.ceil(len(panels) / columns)
    images = [image for *_, image in panels if isinstance(image, np.ndarray)]
    aspect = max((image.shape[0] / image.shape[1] for image in images), default=0.3)
    width = _PANEL_INCHES * max(1, 2 / columns)
    figure = Figure(figsize=(width * columns, (width * min(aspect, 2) + 0.35) * rows), layout="constrained")
    for number, (view, camera, image) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_axis_off()
        title = f"{view.title}, {camera.name}"
        if isinstance(image, DataError):
            title += f": {image.problem}"
        else:
            _draw_panel(axes, view, camera, image)
        axes.set_title(printable(title), parse_math=False, size=10)

    path = path.with_stem(f"{path.stem}_cameras")
    save_figure(figure, path)
    return path


def box_edges(boxes: Array, camera: Camera) -> Array:
    """`[M, 14, 2, 2]`: u and v at both ends of each box's edges, as far as those are in front. The others are NaN."""
    heights = boxes[:, 2:3] + boxes[:, 5:6] * np.repeat([-0.5, 0.5], 4)
    corners = np.dstack([np.tile(footprints(boxes), (1, 2, 1)), heights])
    depths = camera.project(corners.reshape(-1, 3))[:, 2].reshape(-1, 8, 1)[:, _EDGES]
    ends = corners[:, _EDGES]

    with np.errstate(divide="ignore", invalid="ignore"):
        to_other_end = (_NEAREST - depths) / (depths[:, :, ::-1] - depths)
        cut = ends + to_other_end * (ends[:, :, ::-1] - ends)
    ends = np.where(depths < _NEAREST, cut, ends)
    ends[(depths < _NEAREST).all(axis=(2, 3))] = np.nan
    return camera.project(ends.reshape(-1, 3))[:, :2].reshape(len(boxes), len(_EDGES), 2, 2)


def _image_of(camera: Camera) -> Array | DataError:
    if not isinstance(camera.image, Path):
        return np.asarray(camera.image)
    try:
        return read_image(camera.image)
    except DataError as error:
        return error


def _draw_panel(axes: "Axes", view: View, camera: Camera, image: Array) -> None:
    height, width, _ = image.shape
    axes.imshow(image, extent=(0, width, height, 0))
    pixels = camera.project(view.finite_xyz())
    pixels = pixels[inside_image(pixels, width, height)]
    u, v, depths = pixels[:: 1 + len(pixels) // _MAX_POINTS].T
    axes.scatter(u, v, c=depths, s=1.5, linewidths=0, cmap="turbo_r", vmin=0, vmax=_FARTHEST)
    _draw_boxes(axes, view.labels, camera, LABEL_COLOUR, caption_place="bottom")
    _draw_boxes(axes, view.detections, camera, DETECTION_COLOUR, caption_place="top")
    axes.set(xlim=(0, width), ylim=(height, 0))


def _draw_boxes(axes: "Axes", boxes: Boxes[Array], camera: Camera, colour: str, caption_place: str) -> None:
    """All edges are one line, which a NaN breaks after each."""
    edges = box_edges(boxes.boxes, camera)
    u, v = np.pad(edges, ((0, 0), (0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, 2).T
    axes.plot(u, v, color=colour, linewidth=0.8)

    tops = boxes.boxes[:, :3] + boxes.boxes[:, 5:6] * [0, 0, 0.5]
    for (u, v, depth), caption in zip(camera.project(tops), captions(boxes), strict=True):
        if depth > _NEAREST:
            style = {"color": colour, "size": 6, "ha": "center", "va": caption_place}
            axes.annotate(caption, (u, v), parse_math=False, in_layout=False, **style)  # type: ignore[arg-type]
