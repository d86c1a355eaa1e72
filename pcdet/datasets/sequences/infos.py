"""The index of a data set of recordings: everything but the points, packed into a few arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.datasets.cache.store import read_arrays, write_arrays
from pcdet.datasets.sequences.timeline import Timeline
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

UNKNOWN = -1  # as a count, or as a track's number


class RecordedFrame(NamedTuple):
    """One scan of a recording, on its way into the index.

    Attributes:
        scan: The name of its file of points, as its data set finds that.
        time: In nanoseconds.
        pose: `[4, 4]` from its frame to the world, or NaN.
        objects: Boxes `[M, 7]`, or `[M, 9]` with velocities, and their `names`; None if it is unlabelled. They may
            have `num_points`, `difficulties` and `track_ids` too.
    """

    scan: str
    time: int
    pose: Array
    objects: Boxes[Array] | None


@dataclass(frozen=True)
class SequenceInfos:
    """F frames of S recordings, with N boxes of T tracks. Each field is stored as a file of its name.

    Waymo has ten million boxes. So they hold numbers in place of texts, and loader workers share them from the disk.

    Attributes:
        recordings: `[S]` names, as their files have them.
        official_names: `[S]` what the benchmark calls them. That differs only if a file was renamed.
        frame_starts: `[S + 1]` each recording's first frame.
        scans: `[F]` bytes: the names of the files of points.
        times: int64 `[F]` in nanoseconds.
        poses: `[F, 4, 4]` from each frame to the world, or NaN.
        labelled: bool `[F]`.
        box_starts: `[F + 1]` each frame's first box.
        boxes: float32 `[N, 9]` in the LiDAR frame. An unknown velocity is NaN.
        classes: `[N]` positions in `class_names`.
        class_names: All that occur.
        num_points: `[N]` the points in each box, or `UNKNOWN`.
        difficulties: `[N]` as the data set stores them, or 0.
        tracks: `[N]` positions in `track_ids`.
        track_ids: `[T]` bytes. A box that has none has an empty one.
    """

    recordings: Array
    official_names: Array
    frame_starts: Array
    scans: Array
    times: Array
    poses: Array
    labelled: Array
    box_starts: Array
    boxes: Array
    classes: Array
    class_names: Array
    num_points: Array
    difficulties: Array
    tracks: Array
    track_ids: Array

    @classmethod
    def of_recording(cls, name: str, frames: Sequence[RecordedFrame], official_name: str = "") -> "SequenceInfos":
        """Pack one recording's frames, which are in the order of time. There must be at least one."""
        labelled = [frame.objects for frame in frames if frame.objects is not None]
        box_counts = [0 if frame.objects is None else len(frame.objects) for frame in frames]

        def joined(field: str, default: object, dtype: type) -> Array:
            parts: list[Array] = [np.zeros(0, dtype)]
            for objects in labelled:
                values = objects.fields.get(field)
                parts.append(np.full(len(objects), default) if values is None else values)
            return np.concatenate(parts).astype(dtype, copy=False)

        boxes = np.full((sum(box_counts), 9), np.nan, np.float32)
        start = 0
        for objects in labelled:
            boxes[start : start + len(objects), : objects.boxes.shape[1]] = objects.boxes
            start += len(objects)
        class_names, classes = _numbered(joined("names", "", str))
        track_ids, tracks = _numbered(joined("track_ids", "", str))
        return cls(
            recordings=np.array([name]),
            official_names=np.array([official_name or name]),
            frame_starts=np.array([0, len(frames)]),
            scans=np.array([frame.scan.encode() for frame in frames]),
            times=np.array([frame.time for frame in frames], np.int64),
            poses=np.array([frame.pose for frame in frames], np.float64).reshape(len(frames), 4, 4),
            labelled=np.array([frame.objects is not None for frame in frames]),
            box_starts=np.cumsum([0, *box_counts]),
            boxes=boxes,
            classes=classes.astype(np.int16),
            class_names=class_names,
            num_points=joined("num_points", UNKNOWN, np.int32),
            difficulties=joined("difficulties", 0, np.int8),
            tracks=tracks.astype(np.int32),
            track_ids=np.array([text.encode() for text in track_ids.tolist()], bytes),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["SequenceInfos"]) -> "SequenceInfos":
        """Join the infos of one or more recordings."""
        class_names = np.unique(np.concatenate([part.class_names for part in parts]))
        classes = [np.searchsorted(class_names, part.class_names).astype(np.int16)[part.classes] for part in parts]
        track_starts = np.cumsum([0, *(len(part.track_ids) for part in parts)]).tolist()
        renumbered = {
            "class_names": class_names,
            "classes": np.concatenate(classes),
            "tracks": np.concatenate([part.tracks + start for part, start in zip(parts, track_starts, strict=False)]),
            "frame_starts": _joined_starts([part.frame_starts for part in parts]),
            "box_starts": _joined_starts([part.box_starts for part in parts]),
        }
        others = [field.name for field in fields(cls) if field.name not in renumbered]
        return cls(**renumbered, **{name: np.concatenate([getattr(part, name) for part in parts]) for name in others})

    @classmethod
    def read(cls, folder: Path) -> "SequenceInfos":
        """Open what `write` stored."""
        return cls(**read_arrays(folder, cls))

    def write(self, folder: Path) -> None:
        """Store the arrays in a folder."""
        write_arrays(folder, **vars(self))

    def __len__(self) -> int:
        return len(self.times)

    @property
    def timeline(self) -> Timeline:
        """The frames' times and poses."""
        return Timeline(self.frame_starts, self.times, self.poses)

    @property
    def recording_numbers(self) -> Array:
        """`[F]`: each frame's position in `recordings`."""
        return np.arange(len(self.recordings)).repeat(np.diff(self.frame_starts))

    def box_rows(self, row: int) -> Array:
        """The rows of one frame's boxes."""
        return np.arange(self.box_starts[row], self.box_starts[row + 1])

    def boxes_of(self, rows: Array) -> tuple[Array, Array]:
        """The rows `[K]` of all boxes of some frames, and the position `[K]` of each one's frame in `rows`."""
        counts = self.box_starts[rows + 1] - self.box_starts[rows]
        positions = np.arange(len(rows)).repeat(counts)
        offsets = self.box_starts[rows] - (counts.cumsum() - counts)
        return np.arange(len(positions)) + offsets[positions], positions


def _numbered(texts: Array) -> tuple[Array, Array]:
    """The distinct texts in order, and each one's position among them. `np.unique` would sort all of them."""
    values = texts.tolist()
    numbers = {text: number for number, text in enumerate(sorted(set(values)))}
    return np.array(list(numbers), str), np.fromiter(map(numbers.__getitem__, values), int, len(values))


def _joined_starts(parts: Sequence[Array]) -> Array:
    return np.cumsum(np.concatenate([[0], *map(np.diff, parts)]))
