"""The JSON of SUSTechPOINTS, labelCloud and Supervisely. Only a box's turn about z is kept, not its tilt."""

import math
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.io.documents import expecting, read_json
from pcdet.io.labels.boxes import Entry, Labels, as_labels, check_box_count
from pcdet.structures.geometry import wrap_angle

_SIZES = ("length", "width", "height")


def read_json_labels(path: Path, degrees: bool) -> tuple[str, Labels]:
    """The tool's name, and the labels. `degrees` is how labelCloud was set up."""
    content = read_json(path)
    with expecting("a label file of SUSTechPOINTS, labelCloud or Supervisely", path):
        if isinstance(content, dict) and "figures" in content:
            return "Supervisely", as_labels(_figures(content["figures"], _titles(content)), path)
        if isinstance(content, dict) and "objects" in content:
            return "labelCloud", as_labels([_label_cloud(own, degrees) for own in content["objects"]], path)
        objects = content if isinstance(content, list) else content["objs"]
        return "SUSTechPOINTS", as_labels([_sustech(own) for own in objects], path)


def label_cloud_uses_degrees(folder: Path) -> bool:
    """It does by default. `_classes.json` says otherwise."""
    if not (path := folder / "_classes.json").is_file():
        return True
    with expecting("labelCloud's list of classes", path):
        return read_json(path).get("format") != "centroid_rel"


def read_episode(path: Path, scans: list[str]) -> dict[str, Labels]:
    """A Supervisely episode's `annotation.json`, by the scans' file names."""
    files, mapping = dict(enumerate(scans)), path.with_name("frame_pointcloud_map.json")
    if mapping.is_file():
        with expecting("a map from frames to files", mapping):
            files = {int(index): str(name) for index, name in read_json(mapping).items()}
    with expecting("an episode of Supervisely", path):
        content = read_json(path)
        episode, entries = content[0] if isinstance(content, list) else content, dict[str, list[Entry]]()
        titles = _titles(episode)
        for frame in episode["frames"]:
            check_box_count(len(frame["figures"]), path)
            entries.setdefault(files[frame["index"]], []).extend(_figures(frame["figures"], titles))
        return {name: as_labels(entries.get(name, []), path) for name in files.values()}


def _name(value: object) -> str:
    return "" if value is None else str(value)


def _xyz(vector: dict[str, Any]) -> list[float]:
    return [float(vector[axis]) for axis in "xyz"]


def _sustech(own: dict[str, Any]) -> Entry:
    pose = own["psr"]
    return _name(own["obj_type"]), [*_xyz(pose["position"]), *_xyz(pose["scale"]), float(pose["rotation"]["z"])]


def _label_cloud(own: dict[str, Any], degrees: bool) -> Entry:
    if "vertices" in own:  # the bottom face, from its corner at -x, -y to that at -x, +y and on; then the top
        corners = np.array(own["vertices"], float).reshape(8, 3)
        edges = corners[[3, 1, 4]] - corners[0]
        box = [*corners.mean(0), *np.linalg.norm(edges, axis=1), math.atan2(edges[0, 1], edges[0, 0])]
        return _name(own["name"]), box
    turn, size = float(own["rotations"]["z"]), [float(own["dimensions"][key]) for key in _SIZES]
    return _name(own["name"]), [*_xyz(own["centroid"]), *size, wrap_angle(math.radians(turn)) if degrees else turn]


def _titles(content: dict[str, Any]) -> dict[Any, str]:
    return {own[key]: _name(own["classTitle"]) for own in content["objects"] for key in ("key", "id") if key in own}


def _figures(figures: list[dict[str, Any]], titles: dict[Any, str]) -> list[Entry]:
    """Supervisely's boxes face along their y axis."""
    entries: list[Entry] = []
    for figure in (own for own in figures if own.get("geometryType", "cuboid_3d") == "cuboid_3d"):
        shape, title = figure["geometry"], titles[figure["objectKey" if "objectKey" in figure else "objectId"]]
        (width, length, height), turn = _xyz(shape["dimensions"]), float(shape["rotation"]["z"]) + math.pi / 2
        entries.append((title, [*_xyz(shape["position"]), length, width, height, wrap_angle(turn)]))
    return entries


def _vector(*values: float) -> dict[str, float]:
    return dict(zip("xyz", values, strict=True))


def sustech_document(labels: Labels, scan: Path) -> Any:
    poses = [
        {"position": _vector(*box[:3]), "scale": _vector(*box[3:6]), "rotation": _vector(0, 0, box[6])}
        for box in labels.boxes.tolist()
    ]
    return [{"obj_id": str(i + 1), "obj_type": str(labels.names[i]), "psr": pose} for i, pose in enumerate(poses)]


def label_cloud_document(labels: Labels, scan: Path) -> Any:
    objects = [
        {
            "name": name,
            "centroid": _vector(*box[:3]),
            "dimensions": dict(zip(_SIZES, box[3:6], strict=True)),
            "rotations": _vector(0, 0, math.degrees(box[6]) % 360),
        }
        for box, name in zip(labels.boxes.tolist(), labels.names.tolist(), strict=True)
    ]
    return {"folder": scan.parent.name, "filename": scan.name, "path": str(scan), "objects": objects}


def supervisely_document(labels: Labels, scan: Path) -> Any:
    objects, figures = [], []
    for (x, y, z, length, width, height, turn, *_), name in zip(
        labels.boxes.tolist(), labels.names.tolist(), strict=True
    ):
        rotation = _vector(0, 0, wrap_angle(turn - math.pi / 2))
        shape = {"position": _vector(x, y, z), "rotation": rotation, "dimensions": _vector(width, length, height)}
        objects.append({"key": (key := uuid.uuid4().hex), "classTitle": name, "tags": []})
        figures.append({"key": uuid.uuid4().hex, "objectKey": key, "geometryType": "cuboid_3d", "geometry": shape})
    return {"description": "", "key": uuid.uuid4().hex, "tags": [], "objects": objects, "figures": figures}
