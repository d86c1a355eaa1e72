"""Waymo's `Objects` file, which holds the labels or the detections of a whole split, and its submissions."""

import io
import operator
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pcdet.console import track
from pcdet.errors import DataError
from pcdet.io.atomic import atomic_write
from pcdet.io.documents import expecting
from pcdet.io.waymo.messages import message_class, parse
from pcdet.structures.geometry import Array

FrameKey = tuple[str, int]  # a segment's context name, and a timestamp in microseconds

_PIECE_BYTES = 4 << 20
_MAX_FIELD_BYTES = 64 << 20
_OBJECT_TAG = 0x0A  # field 1, with a length
_HAS_LENGTH = 2  # a tag's lowest three bits
_SHARDS = 4  # of a submission

_read_box = operator.attrgetter("x", "y", "z", "length", "width", "height", "heading")


class WaymoObjects(NamedTuple):
    """N labels or detections.

    Attributes:
        frames: `[N]` each one's frame, as a number.
        types: `[N]` positions in `CLASSES`.
        boxes: `[N, 7]` in the vehicle's frame.
        scores: float32 `[N]`.
        in_no_label_zone: bool `[N]`, for detections.
        num_points: `[N]` the points in each label.
        difficulties: `[N]` each label's stored level, or 0.
    """

    frames: Array
    types: Array
    boxes: Array
    scores: Array
    in_no_label_zone: Array
    num_points: Array
    difficulties: Array

    @classmethod
    def zeros(cls, count: int) -> "WaymoObjects":
        """Make arrays to be filled."""
        return cls(
            frames=np.zeros(count, np.int32),
            types=np.zeros(count, np.int8),
            boxes=np.zeros((count, 7)),
            scores=np.zeros(count, np.float32),
            in_no_label_zone=np.zeros(count, bool),
            num_points=np.zeros(count, np.int32),
            difficulties=np.zeros(count, np.int8),
        )

    def take(self, rows: Array | slice) -> "WaymoObjects":
        """Select some."""
        return WaymoObjects(*(values[rows] for values in self))


def read_objects_file(path: Path, frame_numbers: dict[FrameKey, int]) -> WaymoObjects:
    """Read an `Objects` file piece by piece, since the whole message would take several times its gigabyte.

    Args:
        path: The file.
        frame_numbers: The number of each frame so far. New frames are added to it.

    Raises:
        DataError: If the file cannot be read, or is not such a message.
    """
    try:
        with path.open("rb") as file, expecting("an Objects file of Waymo", path, fix="write it again"):
            pieces = list(_pieces(file))
            objects = WaymoObjects.zeros(sum(count for _, count in pieces))
            file.seek(0)
            start = 0
            for size, count in track(pieces, f"Reading {path.name}", len(pieces)):
                messages = parse("Objects", file.read(size)).objects
                _fill(objects.take(slice(start, start + count)), messages, frame_numbers)
                start += count
    except OSError as error:
        raise DataError(f"cannot read the file ({error.strerror})", path=path, fix="check the path") from error
    return objects


def _pieces(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Cut the file between its fields, so that each piece is a message too. Yields their bytes and their objects."""
    content = b""
    while more := file.read(_PIECE_BYTES):
        content += more
        size, count = _whole_fields(content)
        content = content[size:]
        yield size, count
    if content:
        raise ValueError("it is cut off")


def _whole_fields(content: bytes) -> tuple[int, int]:
    """The bytes that the whole fields at the start take, and how many of those are objects."""
    end = 0
    count = 0
    while end + 1 < len(content):
        tag = content[end]
        if tag & 0x87 != _HAS_LENGTH:
            raise ValueError("it has fields that are no objects")
        position = end + 1
        length = 0
        shift = 0
        while position < len(content) - 1 and content[position] & 0x80 and shift < 35:
            length |= (content[position] & 0x7F) << shift
            position += 1
            shift += 7
        length |= content[position] << shift
        if length > _MAX_FIELD_BYTES and position < len(content) - 1:
            raise ValueError(f"a field claims {length:,} bytes")
        if position + 1 + length > len(content):
            break
        end = position + 1 + length
        count += tag == _OBJECT_TAG
    return end, count


def _fill(objects: WaymoObjects, messages: Sequence[Any], frame_numbers: dict[FrameKey, int]) -> None:
    messages = list(messages)
    if not messages:
        return
    labels = [message.label for message in messages]
    keys = [(message.context_name, message.timestamp) for message in messages]
    objects.frames[:] = [frame_numbers.setdefault(key, len(frame_numbers)) for key in keys]
    objects.types[:] = [label.type for label in labels]
    objects.boxes[:] = [_read_box(label.box) for label in labels]
    objects.scores[:] = [message.score for message in messages]
    objects.in_no_label_zone[:] = [message.in_no_label_zone for message in messages]
    objects.num_points[:] = [label.num_points for label in labels]
    objects.difficulties[:] = [label.difficulty for label in labels]


def detection_bytes(detections: WaymoObjects, keys: Sequence[FrameKey]) -> Iterator[bytes]:
    """Yield an `Objects` message in pieces. Joined in any order, any of them are such a message too."""
    for start in range(0, len(detections.frames), 10_000):
        piece = detections.take(slice(start, start + 10_000))
        objects = message_class("Objects")()
        for frame, kind, values, score, is_in_zone in zip(*(column.tolist() for column in piece[:5]), strict=True):
            message = objects.objects.add()
            message.context_name, message.timestamp = keys[frame]
            message.score = score
            if is_in_zone:
                message.in_no_label_zone = True
            message.label.type = kind
            box = message.label.box
            box.x, box.y, box.z, box.length, box.width, box.height, box.heading = values
        yield objects.SerializeToString()


def write_detections(path: Path, detections: WaymoObjects, keys: Sequence[FrameKey]) -> None:
    """Write an `Objects` file. `keys` names the frames by their numbers."""
    with atomic_write(path) as file:
        file.writelines(detection_bytes(detections, keys))


def write_submission(path: Path, detections: WaymoObjects, keys: Sequence[FrameKey], **details: Any) -> None:
    """Write the archive that the leaderboard takes: four `Submission` messages, among which the objects are dealt.

    Args:
        path: The `.tar.gz` file.
        detections: The objects.
        keys: The frames, by their numbers.
        **details: The other fields of a `Submission`.
    """
    with atomic_write(path) as file, tarfile.open(fileobj=file, mode="w:gz", compresslevel=3) as archive:
        for shard in range(_SHARDS):
            content = _submission(detection_bytes(detections.take(slice(shard, None, _SHARDS)), keys), details)
            member = tarfile.TarInfo(f"submission/part{shard}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _submission(pieces: Iterable[bytes], details: dict[str, Any]) -> bytes:
    submission = message_class("Submission")(**details)
    submission.results.SetInParent()
    for piece in pieces:
        submission.results.MergeFromString(piece)
    return submission.SerializeToString()
