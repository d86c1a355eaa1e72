"""Waymo as a source of frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from pcdet.datasets.cache.store import read_rows_of
from pcdet.datasets.scene import Scene
from pcdet.datasets.sequences.infos import SequenceInfos
from pcdet.datasets.sequences.source import RecordingSettings, SequenceSource
from pcdet.datasets.settings import PLAIN_NAME, FeatureSettings
from pcdet.datasets.source import register_dataset
from pcdet.datasets.waymo.frames import NANOSECONDS_PER_TICK
from pcdet.datasets.waymo.range_images import COLUMNS
from pcdet.datasets.waymo.segments import open_segments
from pcdet.errors import DataError
from pcdet.io.npy import NPY_ERRORS
from pcdet.io.waymo.objects import FrameKey
from pcdet.structures import declare_field
from pcdet.structures.geometry import Array

PROCESSED_TAG = "waymo_processed_data_v0_5_0"

_FEATURES = ("x", "y", "z", "intensity", "elongation")
_FRAME_SECONDS = 0.1
_DATABASE_INTERVALS = {"Vehicle": 4, "Pedestrian": 2}  # frames; the database would hold ten million objects otherwise


class WaymoSettings(RecordingSettings):
    """`DATA_CONFIG` of `WaymoDataset`."""

    inert_keys = ("USE_SHARED_MEMORY", "SHARED_MEMORY_FILE_LIMIT", "ROI_BOXES_PATH")

    processed_data_tag: str = Field(default=PROCESSED_TAG, pattern=PLAIN_NAME)
    """The folder of the files that OpenPCDet prepared. A segment that it lacks is converted from the download."""

    filter_empty_boxes_for_train: bool = False
    """Whether training leaves out the labels that have no point."""

    disable_nlz_flag_on_points: bool = False
    """Whether the points in no-label zones are kept."""

    points_tanh_dim: tuple[Annotated[int, Field(ge=3, le=4)], ...] = (3,)
    """The columns, counted from 0, that go through tanh. Raw intensities reach tens of thousands."""

    point_feature_encoding: FeatureSettings = FeatureSettings(src_feature_list=_FEATURES, used_feature_list=_FEATURES)
    """A point has x, y, z, intensity and elongation; with SEQUENCE_CONFIG, its time follows."""

    info_with_fakelidar: Literal[False] = False
    """Info files in OpenPCDet's old box convention are not implemented."""

    use_predbox: Literal[False] = False
    """Loading another model's proposals, as MPPNet does, is not implemented."""

    def adapt_lone_scan(self, points: Array) -> None:
        """Apply POINTS_TANH_DIM too."""
        super().adapt_lone_scan(points)
        _apply_tanh(points, self.points_tanh_dim)


@register_dataset("WaymoDataset")
class WaymoSource(SequenceSource):
    """The Waymo Open Dataset (Sun et al., 2020), whose recordings are called segments."""

    Settings = WaymoSettings
    benchmark = "waymo"
    features = _FEATURES
    _ego_frame = "now"

    settings: WaymoSettings

    def __init__(self, settings: WaymoSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        super().__init__(settings, root, training, class_names)
        if settings.sequence_config.enabled:
            declare_field("poses", per="frame")

    def make_scene(self, index: int, points: Array) -> Scene:
        """With SEQUENCE_CONFIG, add `poses`: those of the merged scans as `[4 * scans, 4]`, as OpenPCDet has them."""
        scene = super().make_scene(index, points)
        sequence = self.settings.sequence_config
        if not sequence.enabled:
            return scene
        row = int(self.rows[index])
        rows = [row, *self.infos.timeline.earlier_rows(row, sequence.earlier_scans)]
        return scene.replace(poses=np.array(self.infos.poses[rows], np.float32).reshape(-1, 4))

    def frame_key(self, index: int) -> FrameKey:
        """Name a frame as the metric and the leaderboard do."""
        segment = self.infos.timeline.recording_of(int(self.rows[index]))
        return str(self.infos.official_names[segment]), self.timestamp(index) // NANOSECONDS_PER_TICK

    def zone_points(self, index: int) -> Array:
        """Read the points `[N, 3]` of a frame's scan that are in no-label zones."""
        stored = _read_stored_scan(self.scan_file(index))
        return stored[stored[:, 5] > 0, :3]

    def _open_infos(self) -> SequenceInfos:
        infos, folders = open_segments(self.root, self.split, self.settings.processed_data_tag)
        self._folders = [folders[name] for name in infos.recordings.tolist()]
        self._id_prefixes = [f"segment-{name}_with_camera_labels" for name in infos.recordings.tolist()]
        return infos

    def _frame_id(self, row: int, recording: int) -> str:
        return f"{self._id_prefixes[recording]}_{row - int(self.infos.frame_starts[recording]):03}"

    def _scan_file(self, row: int) -> Path:
        return self._folders[self.infos.timeline.recording_of(row)] / self.infos.scans[row].decode()

    def _read_scan(self, row: int) -> Array:
        stored = _read_stored_scan(self._scan_file(row))
        if not self.settings.disable_nlz_flag_on_points:
            stored = stored.compress(stored[:, 5] == -1, axis=0)
        points = np.array(stored[:, :5], np.float32)
        _apply_tanh(points, self.settings.points_tanh_dim)
        return points

    def _lag(self, now: int, then: int) -> float:
        """By the frames' numbers, as OpenPCDet's checkpoints expect."""
        return _FRAME_SECONDS * (now - then)

    def _box_rows(self, row: int) -> Array:
        rows = super()._box_rows(row)
        if self.training and self.settings.filter_empty_boxes_for_train:
            return rows[read_rows_of(self.infos.num_points, rows) > 0]
        return rows

    def _database_rows(self, row: int, frame_number: int) -> Array:
        rows = super()._database_rows(row, frame_number)
        skipped = [name for name, interval in _DATABASE_INTERVALS.items() if frame_number % interval]
        return rows[~np.isin(self.infos.class_names[self.infos.classes[rows]], skipped)]

    def _point_recipe(self) -> object:
        return [super()._point_recipe(), self.settings.disable_nlz_flag_on_points, self.settings.points_tanh_dim]


def _apply_tanh(points: Array, columns: Sequence[int]) -> None:
    for column in columns:
        points[:, column] = np.tanh(points[:, column])


def _read_stored_scan(path: Path) -> Array:
    """`[N, 6]`. It is mapped first, so that a header cannot claim more than the file has."""
    fix = "delete its segment's folder, and pcdet converts the download again"
    try:
        stored = np.load(path, mmap_mode="r")
    except (OSError, *NPY_ERRORS) as error:
        raise DataError("the scan is missing or damaged", path=path, fix=fix) from error
    if not isinstance(stored, np.ndarray) or stored.shape[1:] != (COLUMNS,) or stored.dtype.kind != "f":
        raise DataError(f"the scan should have {COLUMNS} numbers for each point", path=path, fix=fix)
    return np.array(stored)
