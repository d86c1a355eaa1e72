"""A folder of the user's own as a source of frames. Nothing is ever written into it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator

from pcdet.config.yaml_format import format_value
from pcdet.console import log
from pcdet.datasets.cache.object_database import ObjectDatabase, read_database
from pcdet.datasets.cache.store import digest, prepared, read_arrays, write_arrays
from pcdet.datasets.custom.cameras import LAYOUT_FIX, cameras_beside, in_level_frame
from pcdet.datasets.custom.earlier_configs import read_for_config
from pcdet.datasets.custom.project import Frame, Project
from pcdet.datasets.custom.recordings import read_recordings
from pcdet.datasets.custom.settings import CustomSettings
from pcdet.datasets.custom.splits import split_frames
from pcdet.datasets.mounting import Mounting
from pcdet.datasets.scene import Scene
from pcdet.datasets.sequences.merging import EarlierScan, merge_scans
from pcdet.datasets.sequences.timeline import Timeline
from pcdet.datasets.source import Source, register_dataset
from pcdet.errors import ConfigError, DataError
from pcdet.io.labels.boxes import Labels, name_key
from pcdet.io.scans import TEXT_SUFFIXES, Cloud, read_cloud
from pcdet.structures import Camera
from pcdet.structures.geometry import Array

_NO_LABELS = Labels(np.zeros((0, 7)), np.zeros(0, str))
_LATER_KEYS = {"scans": {"fields", "scale", "rotation"}, "labels": {"format", "folder", "scale", "facing_y"}}


@dataclass(frozen=True)
class _Origins:
    """The content of a prepared folder: each frame's origin, as `[F, 3]`."""

    origins: Array


@register_dataset("CustomDataset")
class CustomSource(Source):
    """Scans and labels as a labelling tool left them, in any of the layouts and formats that pcdet knows.

    Labels are read afresh at each start, so OpenPCDet's info files and object database are not needed.
    """

    Settings = CustomSettings
    thread_safe = True

    settings: CustomSettings

    def __init__(self, settings: CustomSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        super().__init__(settings, root, training, class_names)
        usual_info_files = (f"custom_infos_{self.default_split}.pkl",)
        if self.info_files and self.info_files != usual_info_files:
            self.split = "+".join(_split_in_name(name) for name in self.info_files)

        project, self.doubts = read_for_config(root, settings.labels, settings.fov_points_only)
        for doubt in self.doubts:
            log.warning(str(doubt))
        frames = []
        for split in self.split.split("+"):
            frames += split_frames(project, split, settings.held_out)
        self.frame_ids = [frame.frame_id for frame in frames]
        self.labelled = frames[0].labels is not None
        self._scans = [str(frame.scan) for frame in frames]
        self._fields_of_view = []
        if settings.fov_points_only:
            self._fields_of_view = [frame.camera for frame in frames]

        frame_labels = [frame.labels or _NO_LABELS for frame in frames]
        box_counts = [len(labels.names) for labels in frame_labels]
        self._box_starts = np.cumsum([0, *box_counts])
        self._stored_boxes = np.concatenate([labels.boxes for labels in frame_labels])
        self._names = self._as_class_names(np.concatenate([labels.names for labels in frame_labels]))
        self._track_ids = _joined_track_ids(frame_labels)
        self._inferred_names = self._warn_of_inferred_names()
        self._origins = self._find_origins()

        self._timeline: Timeline | None = None  # of all the folder's scans, with poses from the level frame
        if settings.poses is not None:
            self._read_motion(project, frames, settings.poses)
        if settings.camera_settings is not None and not any(map(self.cameras, range(len(self)))):
            raise DataError("the config has a CAMERA_CONFIG, but no frame has a camera", path=root, fix=LAYOUT_FIX)

    def points(self, index: int, rng: Generator | None = None) -> Array:
        """Read the scan, convert it as `SCANS` says, and merge earlier ones into it if SEQUENCE_CONFIG says so."""
        settings = self.settings
        origin = self.origin(index)
        points = settings.scans.points(self._read_cloud(index), origin, settings.scan_features)
        sequence = settings.sequence_config
        if self._timeline is None or not sequence.enabled:
            return points

        row = int(self._timeline_rows[index])
        earlier = []
        for then in self._timeline.earlier_rows(row, sequence.earlier_scans):
            cloud = self._read_file(Path(self._timeline_scans[then]))
            own_origin = settings.scans.origin_of(cloud)
            motion = _shift(-origin) @ self._timeline.motion(row, then) @ _shift(own_origin)
            own_points = settings.scans.points(cloud, own_origin, settings.scan_features)
            earlier.append(EarlierScan(own_points, motion, self._timeline.lag(row, then)))
        return merge_scans(points, earlier, sequence.ego_radius, one_hot=sequence.onehot_timestamp)

    def labels(self, index: int) -> tuple[Array, Array]:
        """Give the boxes and names, converted as `LABELS` says, in the frame of the points."""
        rows = self._rows(index)
        boxes = self._level_boxes(self._stored_boxes[rows])
        boxes[:, :3] -= self._origins[index]
        if self.settings.train_with_speed:
            boxes = np.column_stack([boxes, self._velocities[rows]])
        return boxes.astype(np.float32), self._names[rows]

    def cameras(self, index: int) -> list[Camera]:
        """With a CAMERA_CONFIG, list those that are stored beside the scan."""
        if self.settings.camera_settings is None:
            return []
        mounting = self.settings.scans.mounting
        return [
            in_level_frame(camera, mounting, self.origin(index)) for camera in cameras_beside(self.scan_file(index))
        ]

    def pose(self, index: int) -> Array | None:
        """With POSES, give the motion from the frame of the points to that file's world."""
        if self._timeline is None:
            return None
        return self._timeline.poses[self._timeline_rows[index]] @ _shift(self._origins[index])

    def timestamp(self, index: int) -> int | None:
        """With POSES, give that file's time, or else 0.1 s for each scan before this one."""
        if self._timeline is None:
            return None
        return int(self._timeline.times[self._timeline_rows[index]])

    def recording(self, index: int) -> str:
        """Name the frame's folder of scans, if there are several."""
        return self.frame_ids[index].rpartition("/")[0]

    def track_ids(self, index: int) -> Array | None:
        """Give the ids that the label files have. They are unique within a recording."""
        if self._track_ids is None:
            return None
        return self._track_ids[self._rows(index)]

    def in_stored_coordinates(self, index: int, boxes: Array) -> Array:
        """Undo `SCANS.ORIGIN`, `ROTATION` and `SCALE`."""
        return self.settings.scans.mounting.stored_boxes(super().in_stored_coordinates(index, boxes))

    def crop_to_view(self, index: int, scene: Scene) -> Scene:
        """With FOV_POINTS_ONLY, keep the points that fall in the image, if the frame has a calibration."""
        if not self.settings.fov_points_only:
            return scene
        camera = self._fields_of_view[index]
        if camera is None:
            return scene
        level_xyz = scene.points[:, :3] + self.origin(index).astype(np.float32)
        xyz = self.settings.scans.mounting.tilted_points(level_xyz)
        return scene.keep_points(camera.sees(xyz))

    def origin(self, index: int) -> Array:
        """Return the frame's `SCANS.ORIGIN`, as float64 `[3]`."""
        return np.array(self._origins[index])

    def scan_file(self, index: int) -> Path:
        """Return the file of a frame's points."""
        return Path(self._scans[index])

    def location(self, index: int) -> str:
        """Name the frame's file of points."""
        return self._scans[index]

    def check_scan(self, index: int) -> None:
        """Read the file, without converting its points."""
        self._read_cloud(index)

    def data_files(self) -> list[Path]:
        """List the scans. The labels are in memory, so their values enter a recipe in place of their files."""
        return [Path(scan) for scan in self._scans]

    def object_database(self, files: Sequence[str]) -> ObjectDatabase:
        """Prepare it in the cache folder. DB_INFO_PATH is passed over, since the labels may be newer than that.

        A subclass that overrides `points` or `labels` gets the default database of a `Source`.
        """
        if self._reads_frames_unlike(CustomSource):
            return super().object_database(())
        settings = self.settings.model_dump(include={"scans", "labels", "point_feature_encoding"}, exclude=_LATER_KEYS)
        labels = digest(self._box_starts, self._stored_boxes, self._names)
        recipe = [self._scans, settings, labels, *self._later_settings]
        if self._timeline is not None:
            motion = digest(self._timeline.times, self._timeline.poses, self._velocities)
            recipe.append([motion, self.settings.sequence_config.model_dump(), self.settings.train_with_speed])
        name = f"objects_{self.split}"
        folder = prepared(self.root, name, recipe, self.data_files(), self.write_objects, in_place=False)
        return read_database(folder, self.settings.columns)

    @property
    def _stored_columns(self) -> int:
        return self.settings.scans.columns or len(self.settings.scan_features)

    @property
    def _later_settings(self) -> list[object]:
        """For a recipe: those of `_LATER_KEYS` that matter. Without any, what pcdet 0.1 prepared still fits."""
        scans = self.settings.scans
        labels = self.settings.labels
        recipe: list[object] = []
        if names := scans.fields or self._inferred_names:
            recipe.append(dict(names))
        if scans.mounting != Mounting() or labels.scale != 1 or labels.facing_y:
            recipe.append([scans.scale, scans.rotation, labels.scale, labels.facing_y])
        return recipe

    def _level_boxes(self, stored: Array) -> Array:
        return self.settings.scans.mounting.level_boxes(self.settings.labels.decode(stored))

    def _read_motion(self, project: Project, frames: Sequence[Frame], file_name: str) -> None:
        """Velocities draw on all labelled frames, so that those at the edge of a split have both neighbours."""
        recordings = read_recordings(project, file_name)
        sensor_from_level = np.eye(4)
        sensor_from_level[:3, :3] = self.settings.scans.mounting.level_from_sensor.T
        self._timeline = recordings.timeline._replace(poses=recordings.timeline.poses @ sensor_from_level)
        self._timeline_rows = recordings.rows_of(frames)
        self._timeline_scans = [str(frame.scan) for frame in recordings.frames]

        self._velocities = np.zeros((len(self._names), 0))
        if not self.settings.train_with_speed:
            return
        all_labels = [frame.labels or _NO_LABELS for frame in recordings.frames]
        counts = [len(labels.names) for labels in all_labels]
        track_ids = _joined_track_ids(all_labels)
        if track_ids is None:
            fix = "label the objects as tracks, or remove the key"
            raise DataError("TRAIN_WITH_SPEED needs track ids, and no label has one", path=self.root, fix=fix)
        centres = self._level_boxes(np.concatenate([labels.boxes for labels in all_labels]))[:, :3]
        velocities = self._timeline.velocities(np.arange(len(counts)).repeat(counts), track_ids, centres)
        by_frame = np.split(velocities, np.cumsum(counts)[:-1])
        self._velocities = np.concatenate([by_frame[row] for row in self._timeline_rows])

    def _rows(self, index: int) -> slice:
        return slice(self._box_starts[index], self._box_starts[index + 1])

    def _warn_of_inferred_names(self) -> Mapping[str, str]:
        """A config that does not name such columns may have been fitted to another reading of them."""
        if self.scan_file(0).suffix.lower() not in TEXT_SUFFIXES:
            return {}
        try:
            names = self._read_cloud(0).inferred_names
        except DataError:  # whoever loads that frame reports it
            return {}
        if names:
            log.warning(
                f"{self.scan_file(0)}: the coordinates are read from {', '.join(names.values())}, in metres. pcdet 0.1 "
                "could read such a file otherwise, so a config or a model from then may not fit.\n"
                "  fix: run `pcdet init` again, or confirm this with "
                f"DATA_CONFIG.SCANS.FIELDS: {format_value(dict(names))}"
            )
        return names

    def _read_cloud(self, index: int) -> Cloud:
        return self._read_file(self.scan_file(index))

    def _read_file(self, path: Path) -> Cloud:
        return read_cloud(path, self._stored_columns, self.settings.scans.fields)

    def _as_class_names(self, names: Array) -> Array:
        """Apply LABELS.RENAME, then spell each name as CLASS_NAMES does."""
        renames = {name_key(old): new for old, new in self.settings.labels.rename.items()}
        spellings = {name_key(name): name for name in self.class_names}
        distinct, positions = np.unique(names, return_inverse=True)
        converted = []
        for stored_name in distinct.tolist():
            name = renames.get(name_key(stored_name), stored_name)
            if name not in self.class_names:
                name = spellings.get(name_key(name), name)
            converted.append(name)
        return np.array(converted, str)[positions]

    def _find_origins(self) -> Array:
        """float64 `[F, 3]`. Those of `each_scan` and `ground` are prepared, since they need every scan to be read."""
        if not isinstance(self.settings.scans.origin, str):
            return np.tile(np.array(self.settings.scans.origin, float), (len(self), 1))

        def origin_of(index: int) -> Array:
            try:
                return self.settings.scans.origin_of(self._read_cloud(index))
            except DataError:  # whoever loads that frame reports it
                return np.zeros(3)

        def make(target: Path) -> None:
            origins = list(self.map_frames(origin_of, range(len(self)), "Centring scans"))
            write_arrays(target, origins=np.array(origins))

        recipe = [self._scans, self._stored_columns, *self._later_settings]
        folder = prepared(self.root, f"origins_{self.split}", recipe, self.data_files(), make, in_place=False)
        return read_arrays(folder, _Origins)["origins"]


def _shift(offset: Array) -> Array:
    """The matrix `[4, 4]` that adds `offset: [3]`."""
    matrix = np.eye(4)
    matrix[:3, 3] = offset
    return matrix


def _joined_track_ids(frames: Sequence[Labels]) -> Array | None:
    if all(labels.track_ids is None for labels in frames):
        return None
    parts = [np.full(len(labels.names), "") if labels.track_ids is None else labels.track_ids for labels in frames]
    return np.concatenate(parts)


def _split_in_name(name: str) -> str:
    """`custom_infos_val.pkl` gives `val`. The file itself is never read."""
    match = re.fullmatch(r"custom_infos_([^/\\]+)\.pkl", name)
    if match is None:
        raise ConfigError(f"INFO_PATH names {name}, but labels are read in place", fix="remove it, and set DATA_SPLIT")
    return match[1]
