"""`tracklet_labels.xml`, as KITTI's raw recordings have it, and as CVAT and Datumaro export it.

A tracklet is one object through consecutive frames: it has a class and a size, and a pose in each frame. The three
writers give the tags h, w and l different meanings.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar
from xml.etree.ElementTree import Element

from pcdet.datasets.label_formats.base import LabelFile, LabelFormat, ScanFolder, register_label_format
from pcdet.datasets.label_formats.upright import euler_box
from pcdet.io.labels.boxes import Label
from pcdet.io.rows import read_rows
from pcdet.io.scans import scan_name

TRACKLET_FILE = "tracklet_labels.xml"


class _TrackletFormat(LabelFormat):
    size_tags: ClassVar[str]  # of the sizes along a box's x, y and z

    def find(self, folder: ScanFolder) -> Mapping[Path, Path]:
        return folder.file_above(TRACKLET_FILE)

    def read_recording(self, file: LabelFile) -> dict[Path, list[Label]]:
        labels: dict[int, list[Label]] = defaultdict(list)
        for track_number, tracklet in enumerate(_tracklets(file)):
            name = _text(tracklet, "objectType")
            size = _numbers(tracklet, *self.size_tags)
            first_frame = int(_text(tracklet, "first_frame"))
            for frame, pose in enumerate(_child(tracklet, "poses").iterfind("item"), first_frame):
                box = self._box(pose, size)
                if box is not None:
                    labels[frame].append(Label(name, box, track_id=str(track_number)))
        return {scan: labels[frame] for scan, frame in frame_numbers(file).items()}

    def _box(self, pose: Element, size: list[float]) -> list[float] | None:
        """An export's pose has the box's centre, unless it only fills a gap."""
        if _fills_a_gap(pose):
            return None
        return euler_box(_numbers(pose, "tx", "ty", "tz"), size, _angles(pose), "XYZ")


@register_label_format("kitti_tracklets")
class KittiTrackletFormat(_TrackletFormat):
    """KITTI's own: length, width and height, and the centre of the bottom face."""

    size_tags = "lwh"

    def recognises(self, file: LabelFile) -> bool:
        return not _frame_list(file).is_file() and not _has_w_first(file)

    def _box(self, pose: Element, size: list[float]) -> list[float]:
        x, y, z = _numbers(pose, "tx", "ty", "tz")
        return euler_box([x, y, z + size[2] / 2], size, _angles(pose), "ZYX")


@register_label_format("cvat_tracklets")
class CvatTrackletFormat(_TrackletFormat):
    """CVAT's export "Kitti Raw Format", and Datumaro's before 2024: w, h and l lie along x, y and z."""

    size_tags = "whl"

    def recognises(self, file: LabelFile) -> bool:
        return _frame_list(file).is_file() or _has_w_first(file)


@register_label_format("datumaro_tracklets")
class DatumaroTrackletFormat(_TrackletFormat):
    """Datumaro's since 2024: h, w and l lie along x, y and z."""

    size_tags = "hwl"

    def recognises(self, file: LabelFile) -> bool:
        return _frame_list(file).is_file() and not _has_w_first(file)


def has_gaps(file: LabelFile) -> bool:
    """Whether an export has poses that are no objects."""
    return any(_fills_a_gap(pose) for tracklet in _tracklets(file) for pose in tracklet.iterfind("poses/item"))


def _fills_a_gap(pose: Element) -> bool:
    """A tracklet cannot skip frames, so an exporter marks those where the object is absent as out of the image."""
    return _optional_number(pose, "truncation") == 2 and _optional_number(pose, "occlusion") == -1


def _has_w_first(file: LabelFile) -> bool:
    """Only CVAT writes `<w>` before `<h>`."""
    for tracklet in _tracklets(file):
        return [child.tag for child in tracklet if child.tag in ("h", "w")] == ["w", "h"]
    return False


def _frame_list(file: LabelFile) -> Path:
    return file.path.with_name("frame_list.txt")


def frame_numbers(file: LabelFile) -> dict[Path, int]:
    """Each scan's frame: from an exporter's list, or else the number that is its name, or else its position."""
    if _frame_list(file).is_file():
        listed = _read_frame_list(_frame_list(file))
        return {scan: listed[scan_name(scan)] for scan in file.scans if scan_name(scan) in listed}

    frames = {}
    for position, scan in enumerate(file.scans):
        frames[scan] = position
        if scan_name(scan).isdecimal():
            frames[scan] = int(scan_name(scan))
    return frames


def _read_frame_list(path: Path) -> dict[str, int]:
    """Each line has a frame's number, and then its scan's name, perhaps with folders before it."""
    frames = {}
    for row in read_rows(path):
        [frame] = row._replace(fields=row.fields[:1]).numbers(names=["the frame number"])
        scan = " ".join(row.fields[1:]).rpartition("/")[2]
        frames[scan] = int(frame)
    return frames


def _tracklets(file: LabelFile) -> Iterator[Element]:
    return _child(file.xml, "tracklets").iterfind("item")


def _angles(pose: Element) -> list[float]:
    return [_optional_number(pose, "rx"), _optional_number(pose, "ry"), *_numbers(pose, "rz")]


def _child(parent: Element, tag: str) -> Element:
    child = parent.find(tag)
    if child is None:
        raise KeyError(tag)
    return child


def _text(parent: Element, tag: str) -> str:
    return _child(parent, tag).text or ""


def _numbers(parent: Element, *tags: str) -> list[float]:
    return [float(_text(parent, tag)) for tag in tags]


def _optional_number(parent: Element, tag: str) -> float:
    return float(parent.findtext(tag) or 0)
