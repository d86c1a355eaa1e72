"""Xtreme1's export, which has each scan's labels in `result/`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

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
from pcdet.errors import DataError, first_few
from pcdet.io.labels.boxes import Label
from pcdet.io.scans import scan_name

_BOX = "3D_BOX"
_HAND_LABELS = "Ground Truth"


@register_label_format("xtreme1")
class Xtreme1Format(LabelFormat):
    """A file has one set of objects, or a list of sets: the labels, and perhaps the results of models."""

    suffixes = (".json",)

    def find(self, folder: ScanFolder) -> Mapping[Path, Path]:
        if "point_cloud" not in folder.path.name or len(folder.ancestors) < 2:
            return {}
        files = {scan: folder.path.with_name("result") / f"{scan_name(scan)}.json" for scan in folder.scans}
        return {scan: file for scan, file in files.items() if file.is_file()}

    def recognises(self, file: LabelFile) -> bool:
        sets = _sets(file)
        if not all("objects" in entry and "figures" not in entry for entry in sets):
            return False
        return all("contour" in record for entry in sets for record in entry["objects"][:1])

    def read(self, file: LabelFile) -> Iterator[Label]:
        for record in _labelled_objects(file):
            if record["type"] != _BOX:  # such as the box's outline in an image
                continue
            contour = record["contour"]
            angles = read_xyz(contour["rotation3D"])
            box = euler_box(read_xyz(contour["center3D"]), read_xyz(contour["size3D"]), angles, "XYZ")
            name = record.get("className") or record.get("modelClass")
            yield Label(text_of(name), box, text_of(record.get("trackId")))

    def write(self, labels: Sequence[Label], file: LabelFile) -> str:
        records = []
        for name, box, track_id in labels:
            contour = {"center3D": xyz(*box[:3]), "size3D": xyz(*box[3:6]), "rotation3D": xyz(0, 0, box[6])}
            record = {"type": _BOX, "className": name, "contour": contour}
            if track_id:
                record["trackId"] = track_id
            records.append(record)
        return json_text({"objects": records})


def _sets(file: LabelFile) -> list[JsonObject]:
    if isinstance(file.json, list):
        return file.json
    return [file.json]


def _labelled_objects(file: LabelFile) -> list[JsonObject]:
    sets = _sets(file)
    chosen = [entry for entry in sets if entry.get("sourceName") == _HAND_LABELS] or sets
    sources = sorted({text_of(entry.get("sourceName")) for entry in chosen})
    if len(sources) > 1:
        problem = f"the file has the results of {first_few(sources):.200}, and none is called {_HAND_LABELS}"
        raise DataError(problem, path=file.path, fix="export only the one to train on")
    return [record for entry in chosen for record in entry["objects"]]
