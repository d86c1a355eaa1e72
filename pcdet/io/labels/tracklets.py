"""`tracklet_labels.xml`, as CVAT exports it and as KITTI's raw recordings have it.

A tracklet is one object through consecutive frames: it has a class and a size, and a pose in each frame.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from pcdet.io.documents import expecting, read_xml
from pcdet.io.labels.boxes import Entry, Labels, as_labels
from pcdet.io.rows import read_rows


def read_tracklets(path: Path, scans: list[str], from_cvat: bool) -> dict[str, Labels]:
    """Read the labels of a sequence.

    Args:
        path: The XML file.
        scans: The scans' names without suffix, in order. A `frame_list.txt` beside the file takes precedence.
        from_cvat: Whether CVAT wrote it. KITTI gives length, width, height and the bottom's centre. CVAT puts its sizes
            along x, y and z under the tags h, w and l, and gives the centre.

    Returns:
        The labels, by the scans' names.
    """
    entries: dict[int, list[Entry]] = defaultdict(list)
    with expecting("a list of tracklets", path):
        tracklets = _child(read_xml(path), "tracklets")
        for tracklet in tracklets.iterfind("item"):
            for frame, entry in _entries_of(tracklet, from_cvat):
                entries[frame].append(entry)
    return {scan: as_labels(entries[frame], path) for scan, frame in _frame_numbers(path, scans).items()}


def _entries_of(tracklet: Element, from_cvat: bool) -> Iterator[tuple[int, Entry]]:
    """The number of each frame that the object is in, with its box there."""
    name = _text(tracklet, "objectType")
    if from_cvat:
        size = _numbers(tracklet, "h", "w", "l")
        rise_to_centre = 0.0
    else:
        size = _numbers(tracklet, "l", "w", "h")
        rise_to_centre = size[2] / 2

    first_frame = int(_text(tracklet, "first_frame"))
    poses = _child(tracklet, "poses").iterfind("item")
    for frame, pose in enumerate(poses, first_frame):
        x, y, z, heading = _numbers(pose, "tx", "ty", "tz", "rz")
        yield frame, (name, [x, y, z + rise_to_centre, *size, heading])


def _frame_numbers(path: Path, scans: list[str]) -> dict[str, int]:
    """Each scan's frame: from CVAT's list, or else the number that is its name, or else its position."""
    frame_list = path.with_name("frame_list.txt")
    if frame_list.is_file():
        return _read_frame_list(frame_list)

    frames = {}
    for position, scan in enumerate(scans):
        if scan.isdecimal():
            frames[scan] = int(scan)
        else:
            frames[scan] = position
    return frames


def _read_frame_list(path: Path) -> dict[str, int]:
    """Each line has a frame's number, and then its scan's name, perhaps with folders before it."""
    frames = {}
    for row in read_rows(path):
        [frame] = row._replace(fields=row.fields[:1]).numbers(names=["the frame number"])
        scan = " ".join(row.fields[1:]).rpartition("/")[2]
        frames[scan] = int(frame)
    return frames


def _child(parent: Element, tag: str) -> Element:
    child = parent.find(tag)
    if child is None:
        raise KeyError(tag)
    return child


def _text(parent: Element, tag: str) -> str:
    return _child(parent, tag).text or ""


def _numbers(parent: Element, *tags: str) -> list[float]:
    return [float(_text(parent, tag)) for tag in tags]
