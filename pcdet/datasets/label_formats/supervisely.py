"""Supervisely's JSON, as Supervisely writes it and as CVAT does.

An "object" has a class, and a "figure" is an object's box in one frame. The two tools disagree on where a box faces.
Only their keys tell them apart: CVAT's are UUIDs with dashes, and Supervisely's have none.
"""

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from pcdet.datasets.label_formats.base import (
    JsonObject,
    LabelFile,
    LabelFormat,
    ScanFolder,
    json_text,
    read_xyz,
    register_label_format,
    text_of,
    xyz,
)
from pcdet.datasets.label_formats.upright import euler_box
from pcdet.io.documents import expecting, read_json
from pcdet.io.labels.boxes import Label
from pcdet.structures.geometry import wrap_angle

EPISODE_FILE = "annotation.json"

_BOX = "cuboid_3d"
_DASHES_IN_A_UUID = 4


@register_label_format("supervisely")
class SuperviselyFormat(LabelFormat):
    """Supervisely's own file for a scan. A box faces along its y axis."""

    suffixes = (".json",)
    family = "supervisely"
    from_cvat: ClassVar[bool] = False

    def recognises(self, file: LabelFile) -> bool:
        if not isinstance(file.json, dict) or "figures" not in file.json:
            return False
        keys = [text_of(record.get("key")) for record in [file.json, *file.json["figures"]]]
        has_dashes = [key.count("-") == _DASHES_IN_A_UUID for key in keys if key]
        if not has_dashes:
            return not self.from_cvat
        return self.from_cvat in has_dashes

    def read(self, file: LabelFile) -> Iterator[Label]:
        return _read_figures(file.json["figures"], _classes(file.json), faces_y=not self.from_cvat)

    def write(self, labels: Sequence[Label], file: LabelFile) -> str:
        objects = []
        figures = []
        for name, box, track_id in labels:
            x, y, z, length, width, height, heading = box
            size = xyz(length, width, height)
            if not self.from_cvat:
                size = xyz(width, length, height)
                heading = wrap_angle(heading - math.pi / 2)
            geometry = {"position": xyz(x, y, z), "rotation": xyz(0, 0, heading), "dimensions": size}
            key = self._new_key()
            if track_id:  # an object has one key in all the files of a folder
                key = self._spelt(uuid.uuid5(uuid.NAMESPACE_URL, f"{file.path.parent.absolute()!a}#{track_id}"))
            objects.append({"key": key, "classTitle": name, "tags": []})
            figures.append({"key": self._new_key(), "objectKey": key, "geometryType": _BOX, "geometry": geometry})
        return json_text(
            {"description": "", "key": self._new_key(), "tags": [], "objects": objects, "figures": figures}
        )

    def file_name(self, scan: Path, stem: str) -> str:
        return f"{stem}{scan.suffix}.json"

    def _new_key(self) -> str:
        return self._spelt(uuid.uuid4())

    def _spelt(self, key: uuid.UUID) -> str:
        if self.from_cvat:
            return str(key)
        return key.hex


@register_label_format("cvat_supervisely")
class CvatSuperviselyFormat(SuperviselyFormat):
    """CVAT's export "Sly Point Cloud Format". A box faces along its x axis."""

    from_cvat = True


@register_label_format("supervisely_episode")
class EpisodeFormat(LabelFormat):
    """Supervisely's file for a whole recording. A `frame_pointcloud_map.json` beside it names each frame's scan."""

    def find(self, folder: ScanFolder) -> Mapping[Path, Path]:
        return folder.file_above(EPISODE_FILE)

    def recognises(self, file: LabelFile) -> bool:
        return "frames" in _episode(file)

    def read_recording(self, file: LabelFile) -> dict[Path, list[Label]]:
        episode = _episode(file)
        classes = _classes(episode)
        name_of_frame = _scan_names(file)
        labels: dict[str, list[Label]] = {name: [] for name in name_of_frame.values()}
        for frame in episode["frames"]:
            labels[name_of_frame[frame["index"]]] += _read_figures(frame["figures"], classes, faces_y=True)
        return {scan: labels[scan.name] for scan in file.scans if scan.name in labels}


def _episode(file: LabelFile) -> JsonObject:
    if isinstance(file.json, list):
        return file.json[0]
    return file.json


def _scan_names(file: LabelFile) -> dict[int, str]:
    map_file = file.path.with_name("frame_pointcloud_map.json")
    if not map_file.is_file():
        return {index: scan.name for index, scan in enumerate(file.scans)}
    with expecting("a map from frames to files", map_file):
        return {int(index): str(name) for index, name in read_json(map_file).items()}


def _classes(content: JsonObject) -> dict[str | int, str]:
    """Each object's class, under its key and under its id, since a figure may refer to either."""
    classes = {}
    for record in content["objects"]:
        for reference in ("key", "id"):
            if reference in record:
                classes[record[reference]] = text_of(record["classTitle"])
    return classes


def _read_figures(figures: list[JsonObject], classes: dict[str | int, str], faces_y: bool) -> Iterator[Label]:
    for figure in figures:
        if figure.get("geometryType", _BOX) != _BOX:
            continue
        geometry = figure["geometry"]
        centre = read_xyz(geometry["position"])
        box = euler_box(centre, read_xyz(geometry["dimensions"]), read_xyz(geometry["rotation"]), "XYZ")
        if faces_y:
            width, length, height, heading = box[3:]
            box = [*centre, length, width, height, wrap_angle(heading + math.pi / 2)]
        reference = figure.get("objectKey") or figure["objectId"]
        yield Label(classes[reference], box, track_id=text_of(reference))
