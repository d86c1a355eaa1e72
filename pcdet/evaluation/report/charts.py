"""The report's pictures. They are SVG, which takes milliseconds, so that every validation can afford them."""

import base64
import io
import itertools
from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np
from matplotlib.ticker import MaxNLocator
from PIL import Image

from pcdet.evaluation.report.markup import element
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array, footprints
from pcdet.visualization.view import POINT_COLOUR, captions

_COLOURS = ("#2f7ed8", "#e8710a", "#1a9e5f", "#d43d51", "#8e5fd3", "#8c564b", "#d65fb3", "#777", "#a8a200", "#12a5b8")
_WIDTH = 440  # of a chart, in pixels
_HEIGHT = 270
_PLOT_X = (52, 425)
_PLOT_Y = (230, 12)
_MOST_STEPS = 400  # of a line
_FRAME_SIDE = 560  # pixels
_MOST_BOXES = 300  # of each colour in a frame


def line_chart(title: str, lines: Mapping[str, Array], x_name: str, bounds: Array | None = None) -> Element:
    """Draw lines of points `[N, 2]`, by name. `bounds: [2, 2]` are the lowest x and y, and then the highest."""
    if bounds is None:
        everything = np.concatenate(list(lines.values()))
        bounds = np.array([everything.min(0).clip(max=0), everything.max(0)])
    x_ticks, y_ticks = (np.array(MaxNLocator(5).tick_values(low, max(high, low + 1e-6))) for low, high in bounds.T)

    def x_of(values: Array) -> Array:
        return np.interp(values, x_ticks[[0, -1]], _PLOT_X).round(1)

    def y_of(values: Array) -> Array:
        return np.interp(values, y_ticks[[0, -1]], _PLOT_Y).round(1)

    parts = [element("text", x_name, x=sum(_PLOT_X) / 2, y=_HEIGHT - 4, text_anchor="middle")]
    for tick, x in zip(x_ticks, x_of(x_ticks), strict=True):
        parts.append(element("text", f"{tick:g}", x=x, y=_PLOT_Y[0] + 16, text_anchor="middle"))
    for tick, y in zip(y_ticks, y_of(y_ticks), strict=True):
        parts.append(element("line", x1=_PLOT_X[0], x2=_PLOT_X[1], y1=y, y2=y, stroke="#8884"))
        parts.append(element("text", f"{tick:g}", x=_PLOT_X[0] - 6, y=y + 4, text_anchor="end"))

    legend = []
    for (name, line), colour in zip(lines.items(), itertools.cycle(_COLOURS)):
        legend.append(element("span", element("b", "\N{BLACK CIRCLE} ", style=f"color: {colour}"), name))
        if len(line):
            line = line[np.linspace(0, len(line) - 1, min(len(line), _MOST_STEPS)).astype(int)]
            pixels = np.column_stack([x_of(line[:, 0]), y_of(line[:, 1])])
            parts.append(element("polyline", points=_spelt(pixels), fill="none", stroke=colour, stroke_width=1.8))
            parts.append(element("circle", cx=pixels[-1, 0], cy=pixels[-1, 1], r=3, fill=colour))
    chart = element("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", width=_WIDTH, role="img")
    return element("figure", element("figcaption", title), chart, element("div", *legend, class_="legend"))


def frame_picture(title: str, points: Array, boxes_by_colour: Mapping[str, Boxes[Array]]) -> Element:
    """Draw a frame from above with x pointing up, closely around its boxes, of which there is at least one."""
    corners = np.concatenate([footprints(boxes.boxes).reshape(-1, 2) for boxes in boxes_by_colour.values()])
    middle = (corners.min(0) + corners.max(0)) / 2
    largest_box = max(boxes.boxes[:, 3:5].max(initial=0) for boxes in boxes_by_colour.values())
    metres = np.ptp(corners, axis=0).max() + 3 * largest_box

    def pixels_of(xy: Array) -> Array:
        return _FRAME_SIDE * (0.5 - (xy - middle)[..., ::-1] / metres)

    parts = [element("image", href=_dots(pixels_of(points[:, :2])), width=_FRAME_SIDE, height=_FRAME_SIDE)]
    for colour, boxes in boxes_by_colour.items():
        shown = boxes[:_MOST_BOXES]
        for outline, caption in zip(pixels_of(_outlines(shown.boxes)), captions(shown), strict=True):
            style = {"fill": colour, "fill_opacity": 0.08, "stroke": colour, "stroke_width": 1.4}
            parts.append(element("polyline", element("title", caption), points=_spelt(outline), **style))
    picture = element("svg", *parts, viewBox=f"0 0 {_FRAME_SIDE} {_FRAME_SIDE}", width=_FRAME_SIDE, class_="frame")
    return element("figure", element("figcaption", f"{title} ({metres:.3g} m across)"), picture)


def _outlines(boxes: Array) -> Array:
    """`[N, 7, 2]`: from each centre to the middle of the front, and once round."""
    corners = footprints(boxes)
    fronts = corners[:, [0, 3]].mean(1, keepdims=True)
    return np.concatenate([boxes[:, None, :2], fronts, corners, fronts], axis=1)


def _dots(pixels: Array) -> str:
    """A PNG with a dot at each of the pixels `[N, 2]`, as a data URL."""
    columns, rows = pixels[((pixels >= 0) & (pixels < _FRAME_SIDE)).all(1)].astype(int).T
    mask = np.zeros((_FRAME_SIDE, _FRAME_SIDE), np.uint8)
    mask[rows, columns] = 1
    image = Image.fromarray(mask)
    image.putpalette(bytes(3) + bytes.fromhex(POINT_COLOUR[1:]))
    content = io.BytesIO()
    image.save(content, "png", transparency=0)
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()


def _spelt(pixels: Array) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in pixels.tolist())
