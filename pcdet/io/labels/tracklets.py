"""`tracklet_labels.xml`, as CVAT exports it and as KITTI's raw recordings have it."""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from pcdet.io.documents import expecting, read_xml
from pcdet.io.labels.boxes import Entry, Labels, as_labels
from pcdet.io.rows import read_rows


def read_tracklets(path: Path, scans: list[str], from_cvat: bool) -> dict[str, Labels]:
    """By the scans' names without suffix.

    KITTI gives length, width, height and the bottom's centre. CVAT puts its sizes along x, y and z under the tags
    h, w and l, and gives the centre.
    """
    entries = defaultdict[int, list[Entry]](list)
    with expecting("a list of tracklets", path):
        for track in _child(read_xml(path), "tracklets").iterfind("item"):
            name, size = _child(track, "objectType").text or "", _numbers(track, *("hwl" if from_cvat else "lwh"))
            first = int(_child(track, "first_frame").text or "")
            for frame, pose in enumerate(_child(track, "poses").iterfind("item"), first):
                x, y, z, turn = _numbers(pose, "tx", "ty", "tz", "rz")
                entries[frame].append((name, [x, y, z + (0 if from_cvat else size[2] / 2), *size, turn]))
    return {name: as_labels(entries[frame], path) for name, frame in _frame_numbers(path, scans).items()}


def _frame_numbers(path: Path, scans: list[str]) -> dict[str, int]:
    if not (listed := path.with_name("frame_list.txt")).is_file():
        return {name: int(name) if name.isdecimal() else place for place, name in enumerate(scans)}
    rows = [(row._replace(fields=row.fields[:1]), " ".join(row.fields[1:])) for row in read_rows(listed)]
    return {name.rpartition("/")[2]: int(row.numbers(names=["the frame number"])[0]) for row, name in rows}


def _child(parent: Element, tag: str) -> Element:
    if (child := parent.find(tag)) is None:
        raise KeyError(tag)
    return child


def _numbers(parent: Element, *tags: str) -> list[float]:
    return [float(_child(parent, tag).text or "") for tag in tags]
