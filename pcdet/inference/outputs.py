"""Where the detections of many scans go: a file for each, or one bag."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from pcdet.errors import PcdetError
from pcdet.inference.prelabels import PrelabelWriter
from pcdet.inference.scan_sequences import Scan
from pcdet.inference.writers import JsonWriter, is_prediction
from pcdet.io.ros.bag_writer import BagWriter
from pcdet.io.ros.clouds import stamp_of
from pcdet.io.ros.detections import detections_message, markers_message
from pcdet.io.ros.recordings import is_recording
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

_TOPICS = {
    "/pcdet/detections": ("vision_msgs/msg/Detection3DArray", detections_message),
    "/pcdet/markers": ("visualization_msgs/msg/MarkerArray", markers_message),
}


class Output(Protocol):
    """Takes each scan's detections, and is closed at the end."""

    folder: Path

    def write(self, objects: Boxes[Array], scan: Scan) -> None:
        """Store one scan's detections."""

    def close(self) -> None:
        """Finish what is still open."""


class FileOutput:
    """A file for each scan.

    Args:
        writer: The format.
        folder: Where the files go.
        scans: Each scan's file or recording, under the name of its result.
        overwrite: Whether files that are not earlier predictions may be replaced.

    Raises:
        PcdetError: If a file is in the way.
    """

    def __init__(
        self, writer: JsonWriter | PrelabelWriter, folder: Path, scans: Mapping[str, Path], overwrite: bool
    ) -> None:
        self.folder = folder
        self._writer = writer
        recordings = {path for path in set(scans.values()) if is_recording(path)}
        # A label file names its scan, and for a recording's cloud that is the file which `pcdet extract` writes.
        self._scan_files = {name: Path(f"{name}.pcd") if path in recordings else path for name, path in scans.items()}
        self._targets = {name: writer.target(folder, name, file) for name, file in self._scan_files.items()}
        for name, target in self._targets.items():
            _check_replaceable(target, scans[name], overwrite)

    def write(self, objects: Boxes[Array], scan: Scan) -> None:
        """Write one scan's file."""
        header = {}
        if scan.message is not None:
            header = {"frame_id": scan.message.header.frame_id, "stamp_ns": stamp_of(scan.message)}
        self.write_named(objects, scan.name, scan.path, header)

    def write_named(self, objects: Boxes[Array], name: str, scan: Path, header: Mapping[str, object]) -> None:
        """As `write`, for a scan that is known by its name. `header` has the further keys of a JSON file."""
        if isinstance(self._writer, JsonWriter):
            self._writer.write(self._targets[name], objects, scan, header)
        else:
            self._writer.write(self._targets[name], objects, self._scan_files[name])

    def close(self) -> None:
        """Nothing is left open."""


class BagOutput:
    """A ROS 2 bag for the clouds of one recording, to be played beside it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._bag = BagWriter(folder, {topic: kind for topic, (kind, _) in _TOPICS.items()})

    def write(self, objects: Boxes[Array], scan: Scan) -> None:
        """Add one cloud's messages."""
        for topic, (_, spell) in _TOPICS.items():
            fields = spell(objects, scan.message.header.frame_id, stamp_of(scan.message))
            self._bag.write(topic, fields, scan.recorded_at)

    def close(self) -> None:
        """Complete the bag."""
        self._bag.close()


def _check_replaceable(target: Path, scan: Path, overwrite: bool) -> None:
    """An earlier prediction may always be replaced, and the scan itself never."""
    if not target.exists():
        return
    problem = "the file exists, and may hold someone's work"
    if scan.exists() and target.samefile(scan):
        raise PcdetError(problem, path=target, fix="choose another --out")
    if not overwrite and not is_prediction(target):
        raise PcdetError(problem, path=target, fix="choose another --out, or add --overwrite")
