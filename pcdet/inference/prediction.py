"""What a predictor finds in a scan."""

from pathlib import Path
from typing import NamedTuple

from pcdet.inference.given_scans import ScanLike, given_cloud
from pcdet.inference.writers import JsonWriter
from pcdet.io.scans import read_cloud
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array
from pcdet.visualization.birds_eye import draw_views
from pcdet.visualization.view import View


class Prediction(NamedTuple):
    """The objects in one scan, best first, in the scan's own coordinates.

    Attributes:
        boxes: float64 `[N, 7]`: the centre x, y, z and the length, width and height in metres, and the heading in
            radians from -pi to pi. `[N, 9]` adds velocities along x and y, in metres per second. For scans in another
            unit (`SCANS.SCALE`), that takes the metre's place.
        names: `[N]` class names.
        scores: float32 `[N]` confidences.
    """

    boxes: Array
    names: Array
    scores: Array

    def save(self, path: str | Path, scan: str | Path = "scan") -> None:
        """Write the JSON file that `pcdet predict` would.

        Args:
            path: The file.
            scan: The scan's file or name, which is noted in it.
        """
        JsonWriter().write(Path(path), Boxes.of(self), Path(scan))

    def draw(self, scan: ScanLike, path: str | Path) -> None:
        """Draw the boxes on their scan, from above and from the side.

        Args:
            scan: As the predictor takes it. For a file with unusual columns, give what `Predictor.read` makes of it.
            path: The PNG file.
        """
        if isinstance(scan, str | Path):
            scan = read_cloud(Path(scan))
        draw_views([View("", given_cloud(scan, {}).xyz, detections=Boxes.of(self))], None, "", Path(path))
