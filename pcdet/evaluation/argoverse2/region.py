"""Argoverse 2's region of interest: all that is within 5 m of where a vehicle may drive."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from pcdet.errors import DataError
from pcdet.io.documents import expecting, read_json
from pcdet.structures.geometry import Array, footprints

_CELLS_PER_METRE = 10
_MARGIN = 50  # cells
_MAX_CELLS = 1 << 28


def map_file(log: Path) -> Path:
    """Find a log's vector map.

    Raises:
        DataError: If it has none.
    """
    path = next((log / "map").glob("log_map_archive_*.json"), None)
    if path is None:
        fix = (
            "download the log with its map. For a figure that is not official, set EVALUATION.REGION_OF_INTEREST false"
        )
        raise DataError("the metric needs the log's map", path=log / "map", fix=fix)
    return path


class Region:
    """One log's region, on the official raster. That ends with the drivable areas, and so cuts off some of the margin.

    Args:
        log: The log's folder.
    """

    def __init__(self, log: Path) -> None:
        from scipy import ndimage  # slow to import

        path = map_file(log)
        with expecting("a map of Argoverse 2", path, fix="download it again"):
            areas = [
                np.array([[vertex["x"], vertex["y"]] for vertex in area["area_boundary"]], float)
                for area in read_json(path)["drivable_areas"].values()
            ]
            vertices = np.concatenate(areas)
            self._origin = np.floor(vertices.min(axis=0))
            size = (np.ceil(vertices.max(axis=0)) - self._origin + 1) * _CELLS_PER_METRE
            if not size.prod() <= _MAX_CELLS:
                raise ValueError("it covers more than 2.6 square kilometres")
            self._size = size.astype(int)
            image = Image.new("1", tuple(self._size.tolist()))
            for area in areas:
                cells = np.round((area - self._origin) * _CELLS_PER_METRE)
                ImageDraw.Draw(image).polygon(cells.ravel().tolist(), outline=1, fill=1)
        is_inside = ndimage.distance_transform_edt(~np.asarray(image)) <= _MARGIN
        self._bits = np.packbits(is_inside, axis=1)  # a validation keeps those of 150 logs

    def holds(self, boxes: Array, poses: Array) -> Array:
        """Tell which of the boxes `[N, 7]` have a corner in the region. `poses: [N, 4, 4]` take them to the city."""
        corners = np.empty((len(boxes), 2, 4, 3))
        corners[..., :2] = footprints(boxes)[:, None]
        corners[..., 2] = (boxes[:, 2:3] + boxes[:, 5:6] * [-0.5, 0.5])[..., None]
        in_city = corners.reshape(-1, 8, 3) @ poses[:, :2, :3].transpose(0, 2, 1) + poses[:, None, :2, 3]

        cells = np.trunc((in_city - self._origin) * _CELLS_PER_METRE)
        is_on_raster = ((cells >= 0) & (cells < self._size)).all(axis=2)
        columns, rows = cells[is_on_raster].astype(int).T
        is_inside = np.zeros_like(is_on_raster)
        is_inside[is_on_raster] = self._bits[rows, columns // 8] >> (7 - columns % 8) & 1
        return np.asarray(is_inside.any(axis=1))
