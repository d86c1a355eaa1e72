"""ASAM OpenLABEL 1.0, with a file for each scan or one for a recording."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from pcdet.datasets.label_formats.base import (
    JsonObject,
    LabelFile,
    LabelFormat,
    ScanFolder,
    json_text,
    register_label_format,
    text_of,
)
from pcdet.datasets.label_formats.openlabel_systems import CoordinateSystems, quaternion_matrix
from pcdet.datasets.label_formats.upright import euler_matrix, upright_box
from pcdet.errors import DataError
from pcdet.io.documents import expecting
from pcdet.io.labels.boxes import Label
from pcdet.io.scans import scan_name
from pcdet.structures.geometry import transform_points


@register_label_format("openlabel")
class OpenLabelFormat(LabelFormat):
    """`objects` gives each object's class, and `frames` its cuboid in each frame."""

    suffixes = (".json",)

    def find(self, folder: ScanFolder) -> Mapping[Path, Path]:
        found: dict[Path, Path] = {}
        for place in (*folder.label_folders, *folder.ancestors[:2]):
            for path in sorted(place.glob("*.json")):
                file = LabelFile(path, folder.scans)
                try:
                    if not self.recognises(file):
                        continue
                except DataError:
                    if b'"openlabel"' in path.read_bytes():
                        raise
                    continue  # any JSON file may lie beside the scans
                with expecting("an OpenLABEL file", path):
                    found = dict.fromkeys(_frames_of_scans(file), path) | found
        return found

    def recognises(self, file: LabelFile) -> bool:
        return isinstance(file.json, dict) and "openlabel" in file.json

    def read_recording(self, file: LabelFile) -> dict[Path, list[Label]]:
        content = file.json["openlabel"]
        frames = _frames_of_scans(file)
        if not frames and len(content.get("frames", {})) <= 1:  # it is named like its scan
            only_frame: JsonObject = {"objects": {uid: {} for uid in content.get("objects", {})}}
            frames = dict.fromkeys(file.scans, next(iter(content.get("frames", {}).values()), only_frame))
        systems = CoordinateSystems(content, file.path)
        return {scan: list(_read_frame(frame, scan, content, systems)) for scan, frame in frames.items()}

    def write(self, labels: Sequence[Label], file: LabelFile) -> str:
        [scan] = file.scans
        objects = {}
        cuboids = {}
        for number, (name, box, track_id) in enumerate(labels, start=1):
            uid = track_id or str(uuid.uuid4())
            objects[uid] = {"name": f"{name} {track_id or number}", "type": name}
            cuboid = {"name": "box", "val": [*box[:3], 0, 0, box[6], *box[3:6]]}
            cuboids[uid] = {"object_data": {"cuboid": [cuboid]}}
        content = {
            "metadata": {"schema_version": "1.0.0"},
            "streams": {"lidar": {"type": "lidar"}},
            "objects": objects,
            "frames": {"0": {"frame_properties": {"streams": {"lidar": {"uri": scan.name}}}, "objects": cuboids}},
        }
        return json_text({"openlabel": content})


def _frames_of_scans(file: LabelFile) -> dict[Path, JsonObject]:
    """Frames are matched by the files that they name, or else by the scans' numbers, or else in their order."""
    frames = file.json["openlabel"].get("frames", {})
    by_name = {name: frame for frame in frames.values() for name in _named_files(frame)}
    named = {scan: by_name[scan_name(scan)] for scan in file.scans if scan_name(scan) in by_name}
    if named or by_name:
        return named

    by_number = {int(key): frame for key, frame in frames.items() if key.isdecimal() and len(key) < 30}
    numbered = {int(scan_name(scan)): scan for scan in file.scans if scan_name(scan).isdecimal()}
    if numbered.keys() & by_number.keys():
        return {scan: by_number[number] for number, scan in numbered.items() if number in by_number}
    if len(by_number) == len(file.scans):
        return {scan: by_number[number] for scan, number in zip(file.scans, sorted(by_number), strict=True)}
    return {}


def _named_files(frame: JsonObject) -> dict[str, str]:
    """The name of each file of a frame, without its folders and its suffix, with the stream that it belongs to."""
    properties = frame.get("frame_properties", {})
    streams = dict.fromkeys(properties.get("point_cloud_file_names", []), "")
    for stream, description in properties.get("streams", {}).items():
        if description.get("uri") and PureWindowsPath(description["uri"]).suffix.lower() not in (".jpg", ".png"):
            streams[description["uri"]] = stream
    return {scan_name(Path(PureWindowsPath(uri).name)): stream for uri, stream in streams.items()}


def _read_frame(frame: JsonObject, scan: Path, content: JsonObject, systems: CoordinateSystems) -> Iterator[Label]:
    stream = _named_files(frame).get(scan_name(scan), "")
    for uid, record in frame.get("objects", {}).items():
        declared = content.get("objects", {}).get(uid, {})
        cuboids = _cuboids(record) or _cuboids(declared)  # that of an object which never moves may be stated once
        if not cuboids:
            continue
        name = declared.get("type") or record["object_data"]["type"]
        scan_system = systems.of_stream(stream)
        cuboid = next((one for one in cuboids if one.get("coordinate_system") == scan_system), cuboids[0])
        system = cuboid.get("coordinate_system") or declared.get("coordinate_system")
        scan_from_system = systems.matrix(system, scan_system, frame)

        values = [float(value) for value in cuboid["val"]]
        if len(values) == 9:
            rotation = euler_matrix(values[3:6], "ZYX")
        elif len(values) == 10:
            rotation = quaternion_matrix(values[3:7])
        else:
            raise ValueError(f"a cuboid has {len(values)} values, and not 9 or 10")
        centre = transform_points(scan_from_system, np.array(values[:3]))
        box = upright_box(centre.tolist(), values[-3:], scan_from_system[:3, :3] @ rotation)
        yield Label(text_of(name), box, track_id=uid)


def _cuboids(record: JsonObject) -> list[Any]:
    """The standard has a list, but some data sets give a single one."""
    cuboids = record.get("object_data", {}).get("cuboid", [])
    if isinstance(cuboids, dict):
        return [cuboids]
    return cuboids
