"""What is shown of one frame, whether in a picture or in the 3D viewer."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pcdet.io.atomic import atomic_write
from pcdet.structures import Boxes, Camera
from pcdet.structures.geometry import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LABEL_COLOUR = "#3ddc84"
DETECTION_COLOUR = "#ff8a3d"
POINT_COLOUR = "#9aa5b1"
NO_BOXES = Boxes(np.zeros((0, 7)), names=np.zeros(0, str))


class View(NamedTuple):
    """A scan with its boxes, all in the same frame, in metres.

    Attributes:
        title: Names the frame.
        points: `[N, 3 or more]`. Points that are not finite are not shown.
        labels: Boxes with `names`.
        detections: Boxes with `names` and `scores`.
        cameras: With matrices for that frame. Those that have an image are drawn too.
    """

    title: str
    points: Array
    labels: Boxes[Array] = NO_BOXES
    detections: Boxes[Array] = NO_BOXES
    cameras: Sequence[Camera] = ()

    def finite_xyz(self) -> Array:
        """`[N, 3]`: the coordinates of the points that can be shown."""
        xyz = self.points[:, :3]
        return xyz[np.isfinite(xyz).all(1)]


def captions(boxes: Boxes[Array]) -> list[str]:
    """Each box's class, and its score if it has one."""
    if "scores" not in boxes.fields:
        return boxes.names.tolist()
    return [f"{name} {score:.2f}" for name, score in zip(boxes.names, boxes.scores, strict=True)]


def printable(text: str) -> str:
    """For a font. A title may hold a file name that is not UTF-8, whose odd bytes become question marks."""
    return text.encode(errors="replace").decode()


def save_figure(figure: "Figure", path: Path) -> None:
    """Write a PNG file."""
    with atomic_write(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class name in a script that the font lacks
        figure.savefig(file, format="png", dpi=110)
