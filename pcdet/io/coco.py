"""A 2D detector's results in COCO's JSON format, with their masks."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from pcdet.errors import DataError
from pcdet.io.documents import expecting, read_json
from pcdet.structures.geometry import Array

MAX_BYTES = 8 << 30
_LONGEST_NUMBER = 40  # bits of a run's length


class CocoFile(NamedTuple):
    """N objects in I images.

    Attributes:
        file_names: `[I]`, with forward slashes.
        sizes: `[I, 2]` width and height, or zeros where the file does not say.
        images: `[N]` each object's row in `file_names`.
        names: `[N]` category names.
        boxes: `[N, 4]` left, top, right and bottom, in pixels.
        scores: `[N]`. An object without one is a label, and has NaN.
        segmentations: For each object what `decode_mask` takes, or None.
    """

    file_names: list[str]
    sizes: Array
    images: Array
    names: Array
    boxes: Array
    scores: Array
    segmentations: list[Any]


def read_coco(path: Path, image_list: Path | None = None) -> CocoFile:
    """Read a COCO file, or a bare list of results whose images and categories are in the COCO file `image_list`.

    Raises:
        DataError: If a file is unreadable or malformed.
    """
    content = read_json(path, MAX_BYTES)
    tables = content
    if image_list is not None:
        tables = read_json(image_list, MAX_BYTES)
    elif isinstance(content, list):
        problem = "the file is a bare list of results, which names neither its images nor its categories"
        raise DataError(problem, path=path, fix="give the COCO file that does as VIRTUAL_POINTS.IMAGE_LIST")

    with expecting("a COCO file", image_list or path):
        images = tables["images"]
        file_names = [image["file_name"].replace("\\", "/").removeprefix("./") for image in images]
        sizes = np.array([(image.get("width", 0), image.get("height", 0)) for image in images], np.int64)
        row_of_image = {str(image["id"]): row for row, image in enumerate(images)}
        name_of_category = {str(category["id"]): str(category["name"]) for category in tables["categories"]}
        if len(row_of_image) < len(images) or len(set(file_names)) < len(images):
            raise ValueError("two of its images have the same id or the same file_name")

    with expecting("a COCO file", path):
        objects = content
        if not isinstance(content, list):
            objects = content["annotations"]
        return CocoFile(
            file_names=file_names,
            sizes=sizes.reshape(-1, 2),
            images=np.array([_look_up(record, "image_id", row_of_image) for record in objects], np.int64),
            names=np.array([_look_up(record, "category_id", name_of_category) for record in objects], str),
            boxes=_boxes(objects),
            scores=_scores(objects),
            segmentations=[record.get("segmentation") or None for record in objects],
        )


def _look_up(record: dict[str, Any], key: str, table: dict[str, Any]) -> Any:
    wanted = str(record[key])
    if wanted not in table:
        raise ValueError(f"an object has the {key} {wanted:.40}, which is not listed")
    return table[wanted]


def _boxes(objects: list[dict[str, Any]]) -> Array:
    boxes = np.array([record["bbox"] for record in objects], float).reshape(len(objects), 4)
    if not np.isfinite(boxes).all() or (boxes[:, 2:] < 0).any():
        raise ValueError("each bbox must be x, y, width and height")
    if len(boxes) and boxes.max() <= 1:
        raise ValueError("its boxes are shares of the image, and not pixels")
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def _scores(objects: list[dict[str, Any]]) -> Array:
    scores = np.array([record.get("score") for record in objects], float).reshape(len(objects))
    if ((scores < 0) | (scores > 1)).any():
        raise ValueError("each score must be from 0 to 1")
    return scores


def decode_mask(segmentation: Any, width: int, height: int) -> Array:
    """Turn a list of polygons, or a run-length mask in either of its spellings, into bool `[height, width]`.

    Raises:
        ValueError: If it is malformed, or of another size.
    """
    if isinstance(segmentation, list):
        return _filled_polygons(segmentation, width, height)
    runs = segmentation["counts"]
    if isinstance(runs, str):
        runs = _unpack_runs(runs)
    if list(segmentation["size"]) != [height, width] or sum(runs) != height * width or min(runs) < 0:
        raise ValueError(f"a mask does not cover its image of {width} x {height} pixels")
    is_on = np.arange(len(runs)) % 2 == 1
    return is_on.repeat(runs).reshape(width, height).T  # the runs go down the columns, and begin with zeros


def encode_mask(mask: Array) -> dict[str, list[int]]:
    """The plain run-length form of bool `[height, width]`."""
    changes = np.flatnonzero(np.diff(mask.ravel(order="F"), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}


def _filled_polygons(polygons: list[Any], width: int, height: int) -> Array:
    canvas = Image.new("1", (width, height))
    for polygon in polygons:
        corners = np.array(polygon, float).reshape(-1, 2)
        if not (np.abs(corners) <= 2 * max(width, height)).all():
            raise ValueError("a polygon lies far outside its image")
        if len(corners) >= 3:
            ImageDraw.Draw(canvas).polygon(corners.ravel().tolist(), fill=1)
    return np.asarray(canvas, bool)


def _unpack_runs(text: str) -> list[int]:
    """Each character, less 48, has five bits of a signed number, lowest first, and a sixth that says "more follow".

    From the fourth on, a number is the difference from the run before the last.
    """
    runs: list[int] = []
    number = 0
    bits = 0
    for character in text:
        code = ord(character) - 48
        number += (code % 32) << bits
        bits += 5
        if not 0 <= code < 64 or bits > _LONGEST_NUMBER:
            raise ValueError("a mask's counts are damaged")
        if code >= 32:
            continue
        if code >= 16:
            number -= 1 << bits
        if len(runs) >= 3:
            number += runs[-2]
        runs.append(number)
        number = 0
        bits = 0
    return runs
