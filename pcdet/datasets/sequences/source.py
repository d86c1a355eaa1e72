"""The source of a data set of recordings, which Waymo, Argoverse 2 and ONCE derive from."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.random import Generator
from pydantic import PositiveInt

from pcdet.config.settings import LowerCaseSettings
from pcdet.datasets.cache.object_database import ObjectDatabase, collect_objects, joined_database
from pcdet.datasets.cache.openpcdet_database import read_openpcdet_databases
from pcdet.datasets.cache.store import Part, digest, prepared_parts, read_rows_of
from pcdet.datasets.scene import Scene
from pcdet.datasets.sequences.infos import SequenceInfos
from pcdet.datasets.sequences.merging import (
    NO_SEQUENCE,
    EarlierScan,
    SequenceSettings,
    as_present_scan,
    check_feature_count,
    merge_scans,
)
from pcdet.datasets.settings import DataSettings
from pcdet.datasets.source import Source
from pcdet.errors import DataError, raise_together
from pcdet.io.labels.boxes import name_key
from pcdet.structures.geometry import Array


class IntervalSettings(LowerCaseSettings):
    """`DATA_CONFIG.SAMPLED_INTERVAL`: use every n-th frame of all recordings joined."""

    train: PositiveInt = 1
    """In training."""

    test: PositiveInt = 1
    """In evaluation, which then scores only those frames."""


class RecordingSettings(DataSettings):
    """The keys of `DATA_CONFIG` that the data sets of recordings share."""

    sampled_interval: IntervalSettings = IntervalSettings()
    """Thins out the frames, of which neighbours are nearly copies."""

    sequence_config: SequenceSettings = NO_SEQUENCE
    """With this block, earlier scans are merged into each frame."""

    train_with_speed: bool = False
    """Whether boxes have two more columns: the velocity along x and y, in metres per second."""

    def adapt_lone_scan(self, points: Array) -> None:
        """Mark it as the present scan."""
        as_present_scan(points, self.sequence_config)


class SequenceSource(Source):
    """Frames that are the scans of recordings, with poses and times.

    A frame has an *index* in the split, and a *row* in `infos`, which also has the skipped and unlabelled scans.

    Attributes:
        features: What a stored point has.
        infos: The index of the split's recordings.
        rows: `[len(self)]` each frame's row.
    """

    curated = True
    thread_safe = True
    features: ClassVar[tuple[str, ...]] = ("x", "y", "z", "intensity")
    _ego_frame: ClassVar[Literal["then", "now"]] = "then"

    settings: RecordingSettings

    def __init__(self, settings: RecordingSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        super().__init__(settings, root, training, class_names)
        check_feature_count(settings.point_feature_encoding.src_feature_list, self.features, settings.sequence_config)
        self.infos = self._open_infos()
        self.labelled = bool(self.infos.labelled.any())
        interval = settings.sampled_interval.test
        if training:
            interval = settings.sampled_interval.train
        self.rows = np.flatnonzero(self.infos.labelled == self.labelled)[::interval]

        recordings = self.infos.recording_numbers[self.rows].tolist()
        self.frame_ids = list(map(self._frame_id, self.rows.tolist(), recordings))
        self._usual_ids: object = self.frame_ids  # unless a subclass replaces them
        spellings = {name_key(name): name for name in class_names}
        self._names = np.array([spellings.get(name_key(name), name) for name in self.infos.class_names.tolist()], str)

    def __getstate__(self) -> dict[str, Any]:
        """A loader worker needs only the ids of the frames that it loads, and all would take 20 MB in each."""
        state = dict(vars(self))
        if self.frame_ids is self._usual_ids:
            state["frame_ids"] = state["_usual_ids"] = _FrameIds(self)
        else:
            state["_usual_ids"] = None
        return state

    @abstractmethod
    def _open_infos(self) -> SequenceInfos:
        """Index the split's recordings."""

    @abstractmethod
    def _frame_id(self, row: int, recording: int) -> str:
        """Name the frame in a row, which is of the recording with that number."""

    @abstractmethod
    def _scan_file(self, row: int) -> Path:
        """Find a row's file of points."""

    @abstractmethod
    def _read_scan(self, row: int) -> Array:
        """Read a row's points, as float32 `[N, features]`."""

    def points(self, index: int, rng: Generator | None = None) -> Array:
        """Read the frame's scan, merged with earlier ones if SEQUENCE_CONFIG says so."""
        return self._merged_points(int(self.rows[index]))

    def labels(self, index: int) -> tuple[Array, Array]:
        """Give the boxes, and their names as CLASS_NAMES spells them."""
        rows = self._box_rows(int(self.rows[index]))
        boxes = read_rows_of(self.infos.boxes, rows)
        return self.as_labels(boxes), self._names[read_rows_of(self.infos.classes, rows)]

    def as_labels(self, boxes: Array) -> Array:
        """Keep the velocities only with TRAIN_WITH_SPEED. They are NaN where they are unknown."""
        if not self.settings.train_with_speed:
            return boxes[:, :7]
        return np.pad(boxes, ((0, 0), (0, 9 - boxes.shape[1])), constant_values=np.nan)

    def track_ids(self, index: int) -> Array | None:
        """Give the data set's own ids."""
        if not any(self.infos.track_ids[-1:].tolist()):
            return None
        tracks = self.infos.tracks[self._box_rows(int(self.rows[index]))]
        return np.array([text.decode() for text in self.infos.track_ids[tracks].tolist()], str)

    def pose(self, index: int) -> Array | None:
        """Give the motion from the frame to its recording's world."""
        return self.infos.timeline.pose(int(self.rows[index]))

    def timestamp(self, index: int) -> int:
        """Give the time of the frame's scan."""
        return int(self.infos.times[self.rows[index]])

    def recording(self, index: int) -> str:
        """Name the frame's recording."""
        return self._recording_name(int(self.rows[index]))

    def scan_file(self, index: int) -> Path:
        """Return the file of a frame's own scan."""
        return self._scan_file(int(self.rows[index]))

    def location(self, index: int) -> str:
        """Name the file of the frame's own scan."""
        return str(self.scan_file(index))

    def check_scan(self, index: int) -> None:
        """The file must be there. Reading all of a terabyte would take hours."""
        if not self.scan_file(index).is_file():
            raise DataError("the scan is missing", path=self.scan_file(index), fix="restore it")

    def data_files(self) -> list[Path]:
        """List the frames' own scans."""
        return [self.scan_file(index) for index in range(len(self))]

    def object_database(self, files: Sequence[str]) -> ObjectDatabase:
        """Open the databases in DB_INFO_PATH if they exist, or else prepare one, recording by recording.

        A subclass that overrides `points` or `labels` gets the default database of a `Source`.
        """
        if self._reads_frames_unlike(SequenceSource):  # type: ignore[type-abstract]
            return super().object_database(files)
        paths = [self.root / name for name in files]
        if paths and all(path.is_file() for path in paths):
            return read_openpcdet_databases(paths, self.root, self.settings.columns)
        for path in paths:
            if "dbinfos" not in path.name:
                raise DataError("the file in DB_INFO_PATH is missing", path=path, fix="remove the key")

        parts = [self._objects_part(number) for number in range(len(self.infos.recordings))]
        results = prepared_parts(self.root, "objects", parts, "Collecting objects")
        raise_together([result for result in results if isinstance(result, DataError)])
        folders = [result for result in results if isinstance(result, Path)]
        return joined_database(self.root, f"objects_{self.split}", folders, self.settings.columns)

    def _recording_name(self, row: int) -> str:
        return str(self.infos.recordings[self.infos.timeline.recording_of(row)])

    def _box_rows(self, row: int) -> Array:
        """The rows of the boxes that count as a frame's labels."""
        return self.infos.box_rows(row)

    def _merged_points(self, row: int) -> Array:
        sequence = self.settings.sequence_config
        if not sequence.enabled:
            return self._read_scan(row)
        timeline = self.infos.timeline
        earlier_rows = timeline.earlier_rows(row, sequence.earlier_scans)
        scans = {each: self._read_scan(each) for each in {row, *earlier_rows}}
        earlier = [EarlierScan(scans[then], timeline.motion(row, then), self._lag(row, then)) for then in earlier_rows]
        return merge_scans(scans[row], earlier, sequence.ego_radius, self._ego_frame, sequence.onehot_timestamp)

    def _lag(self, now: int, then: int) -> float:
        return self.infos.timeline.lag(now, then)

    def _database_rows(self, row: int, frame_number: int) -> Array:
        """The rows of a frame's boxes that go into the object database."""
        rows = self.infos.box_rows(row)
        return rows[np.isin(self._names[self.infos.classes[rows]], self.class_names)]

    def _point_recipe(self) -> object:
        """The settings that decide what a frame's points are."""
        return self.settings.sequence_config.model_dump()

    def _objects_part(self, recording: int) -> Part:
        infos = self.infos
        first, end = infos.frame_starts[recording : recording + 2].tolist()

        def read(frame_number: int) -> tuple[Scene, None]:
            rows = self._database_rows(first + frame_number, frame_number)
            points = np.zeros((0, self.settings.columns), np.float32)
            if len(rows):
                points = self._merged_points(first + frame_number)
            return Scene("", points, np.asarray(infos.boxes[rows]), self._names[infos.classes[rows]]), None

        def make(target: Path) -> None:
            collect_objects(target, end - first, read, lambda function, indices, _: map(function, indices))

        boxes = slice(infos.box_starts[first], infos.box_starts[end])
        content = digest(infos.times[first:end], infos.boxes[boxes], infos.classes[boxes])
        recipe = [content, self._names.tolist(), sorted(self.class_names), self._point_recipe()]
        return Part(str(infos.recordings[recording]), recipe, make)


class _FrameIds(Sequence[str]):
    """A source's `frame_ids`, each made when it is asked for."""

    def __init__(self, source: SequenceSource) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        row = int(self._source.rows[index])
        return self._source._frame_id(row, self._source.infos.timeline.recording_of(row))
