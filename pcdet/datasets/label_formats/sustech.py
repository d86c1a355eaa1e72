"""SUSTechPOINTS' JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from pcdet.datasets.label_formats.base import (
    JsonObject,
    LabelFile,
    LabelFormat,
    json_text,
    read_xyz,
    register_label_format,
    text_of,
    xyz,
)
from pcdet.datasets.label_formats.upright import euler_box
from pcdet.io.labels.boxes import Label


@register_label_format("sustechpoints")
class SustechFormat(LabelFormat):
    """A list of objects, on its own or under `objs`. `psr` stands for position, scale and rotation."""

    suffixes = (".json",)

    def recognises(self, file: LabelFile) -> bool:
        if isinstance(file.json, list):
            return all("psr" in record for record in file.json[:1])
        return "objs" in file.json

    def read(self, file: LabelFile) -> Iterator[Label]:
        for record in sustech_records(file.json):
            pose = record["psr"]
            box = euler_box(read_xyz(pose["position"]), read_xyz(pose["scale"]), read_xyz(pose["rotation"]), "XYZ")
            yield Label(text_of(record["obj_type"]), box, text_of(record.get("obj_id")))

    def write(self, labels: Sequence[Label], file: LabelFile) -> str:
        records = []
        for number, (name, box, track_id) in enumerate(labels, start=1):
            pose = {"position": xyz(*box[:3]), "scale": xyz(*box[3:6]), "rotation": xyz(0, 0, box[6])}
            records.append({"obj_id": track_id or str(number), "obj_type": name, "psr": pose})
        return json_text(records)


def sustech_records(content: Any) -> list[JsonObject]:
    """The objects of a file."""
    if isinstance(content, list):
        return content
    return content["objs"]
