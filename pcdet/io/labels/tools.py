"""Reads and writes the JSON of three labelling tools: SUSTechPOINTS, labelCloud and Supervisely.

Only a box's turn about z is kept, not its tilt.
"""

import math
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.io.documents import expecting, read_json
from pcdet.io.labels.boxes import Entry, Labels, as_labels, check_box_count
from pcdet.structures.geometry import wrap_angle

JsonObject = dict[str, Any]

_LABEL_CLOUD_SIZES = ("length", "width", "height")
_SUPERVISELY_BOX = "cuboid_3d"


def read_json_labels(path: Path, degrees: bool) -> tuple[str, Labels]:
    """Read one frame's file, and tell from its keys which tool wrote it.

    Args:
        path: The file.
        degrees: Whether labelCloud was set up to write angles in degrees.

    Returns:
        The tool's name, and the labels.
    """
    content = read_json(path)
    with expecting("a label file of SUSTechPOINTS, labelCloud or Supervisely", path):
        if isinstance(content, dict) and "figures" in content:
            tool = "Supervisely"
            entries = _supervisely_entries(content["figures"], _supervisely_classes(content))
        elif isinstance(content, dict) and "objects" in content:
            tool = "labelCloud"
            entries = [_label_cloud_entry(record, degrees) for record in content["objects"]]
        else:
            tool = "SUSTechPOINTS"
            entries = _sustech_entries(content)
        return tool, as_labels(entries, path)


def _class_name(value: object) -> str:
    if value is None:
        return ""
    return str(value)


def _read_vector(vector: JsonObject) -> list[float]:
    return [float(vector[axis]) for axis in "xyz"]


def _vector(x: float, y: float, z: float) -> dict[str, float]:
    return {"x": x, "y": y, "z": z}


# SUSTechPOINTS


def _sustech_entries(content: Any) -> list[Entry]:
    """The file is a list of objects, or has one under `objs`. `psr` stands for position, scale and rotation."""
    records = content
    if not isinstance(content, list):
        records = content["objs"]

    entries: list[Entry] = []
    for record in records:
        pose = record["psr"]
        name = _class_name(record["obj_type"])
        centre = _read_vector(pose["position"])
        size = _read_vector(pose["scale"])
        heading = float(pose["rotation"]["z"])
        entries.append((name, [*centre, *size, heading]))
    return entries


def sustech_document(labels: Labels, scan: Path) -> Any:
    """The content of SUSTechPOINTS' label file for a scan."""
    records = []
    for index, box in enumerate(labels.boxes.tolist()):
        pose = {"position": _vector(*box[:3]), "scale": _vector(*box[3:6]), "rotation": _vector(0, 0, box[6])}
        records.append({"obj_id": str(index + 1), "obj_type": str(labels.names[index]), "psr": pose})
    return records


# labelCloud


def label_cloud_uses_degrees(folder: Path) -> bool:
    """Whether the labels in `folder` have angles in degrees. They do, unless `_classes.json` says otherwise."""
    path = folder / "_classes.json"
    if not path.is_file():
        return True
    with expecting("labelCloud's list of classes", path):
        return read_json(path).get("format") != "centroid_rel"


def _label_cloud_entry(record: JsonObject, degrees: bool) -> Entry:
    if "vertices" in record:
        box = _box_from_vertices(record["vertices"])
        return _class_name(record["name"]), box

    heading = float(record["rotations"]["z"])
    if degrees:
        heading = wrap_angle(math.radians(heading))
    size = [float(record["dimensions"][key]) for key in _LABEL_CLOUD_SIZES]
    return _class_name(record["name"]), [*_read_vector(record["centroid"]), *size, heading]


def _box_from_vertices(vertices: list[list[float]]) -> list[float]:
    """They go round the bottom face, from its corner at -x, -y to that at -x, +y and on; then round the top."""
    corners = np.array(vertices, float).reshape(8, 3)
    edges = corners[[3, 1, 4]] - corners[0]  # along the length, the width and the height
    heading = math.atan2(edges[0, 1], edges[0, 0])
    return [*corners.mean(axis=0), *np.linalg.norm(edges, axis=1), heading]


def label_cloud_document(labels: Labels, scan: Path) -> Any:
    """The content of labelCloud's label file for a scan, with angles in degrees."""
    records = []
    for box, name in zip(labels.boxes.tolist(), labels.names.tolist(), strict=True):
        record = {
            "name": name,
            "centroid": _vector(*box[:3]),
            "dimensions": dict(zip(_LABEL_CLOUD_SIZES, box[3:6], strict=True)),
            "rotations": _vector(0, 0, math.degrees(box[6]) % 360),
        }
        records.append(record)
    return {"folder": scan.parent.name, "filename": scan.name, "path": str(scan), "objects": records}


# Supervisely. An "object" has a class, and a "figure" is an object's box in one frame. Boxes face along their y axis.


def read_episode(path: Path, scans: list[str]) -> dict[str, Labels]:
    """Read the `annotation.json` of a Supervisely episode, which labels a sequence of scans.

    Args:
        path: The file.
        scans: The scans' file names, in the order of the frames. A `frame_pointcloud_map.json` takes precedence.

    Returns:
        The labels, by the scans' file names.
    """
    scan_of_frame = _scans_of_episode(path, scans)
    with expecting("an episode of Supervisely", path):
        episode = read_json(path)
        if isinstance(episode, list):
            episode = episode[0]
        classes = _supervisely_classes(episode)

        entries: dict[str, list[Entry]] = {scan: [] for scan in scan_of_frame.values()}
        for frame in episode["frames"]:
            check_box_count(len(frame["figures"]), path)
            scan = scan_of_frame[frame["index"]]
            entries[scan] += _supervisely_entries(frame["figures"], classes)
        return {scan: as_labels(scan_entries, path) for scan, scan_entries in entries.items()}


def _scans_of_episode(path: Path, scans: list[str]) -> dict[int, str]:
    map_file = path.with_name("frame_pointcloud_map.json")
    if not map_file.is_file():
        return dict(enumerate(scans))
    with expecting("a map from frames to files", map_file):
        return {int(index): str(name) for index, name in read_json(map_file).items()}


def _supervisely_classes(content: JsonObject) -> dict[str | int, str]:
    """Each object's class, under its key and under its id, since a figure may refer to either."""
    classes = {}
    for record in content["objects"]:
        for reference in ("key", "id"):
            if reference in record:
                classes[record[reference]] = _class_name(record["classTitle"])
    return classes


def _supervisely_entries(figures: list[JsonObject], classes: dict[str | int, str]) -> list[Entry]:
    entries: list[Entry] = []
    for figure in figures:
        if figure.get("geometryType", _SUPERVISELY_BOX) != _SUPERVISELY_BOX:
            continue
        geometry = figure["geometry"]
        if "objectKey" in figure:
            name = classes[figure["objectKey"]]
        else:
            name = classes[figure["objectId"]]
        width, length, height = _read_vector(geometry["dimensions"])
        heading = wrap_angle(float(geometry["rotation"]["z"]) + math.pi / 2)
        entries.append((name, [*_read_vector(geometry["position"]), length, width, height, heading]))
    return entries


def supervisely_document(labels: Labels, scan: Path) -> Any:
    """The content of Supervisely's label file for a scan."""
    objects = []
    figures = []
    for box, name in zip(labels.boxes.tolist(), labels.names.tolist(), strict=True):
        x, y, z, length, width, height, heading = box[:7]
        geometry = {
            "position": _vector(x, y, z),
            "rotation": _vector(0, 0, wrap_angle(heading - math.pi / 2)),
            "dimensions": _vector(width, length, height),
        }
        key = _new_key()
        objects.append({"key": key, "classTitle": name, "tags": []})
        figures.append({"key": _new_key(), "objectKey": key, "geometryType": _SUPERVISELY_BOX, "geometry": geometry})
    return {"description": "", "key": _new_key(), "tags": [], "objects": objects, "figures": figures}


def _new_key() -> str:
    return uuid.uuid4().hex
