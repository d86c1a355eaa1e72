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
from pcdet.datasets.conventions import LabelSettings, ScanSettings
from pcdet.datasets.custom.earlier_configs import read_for_config
from pcdet.datasets.custom.splits import Span, split_frames
from pcdet.datasets.mounting import Mounting
from pcdet.datasets.scene import Scene
from pcdet.datasets.settings import DataSettings
from pcdet.datasets.source import Source, register_dataset
from pcdet.errors import ConfigError, DataError
from pcdet.io.labels.boxes import Labels, name_key
from pcdet.io.scans import TEXT_SUFFIXES, Cloud, read_cloud
from pcdet.structures.geometry import Array

_NO_LABELS = Labels(np.zeros((0, 7)), np.zeros(0, str))
_LATER_KEYS = {"scans": {"fields", "scale", "rotation"}, "labels": {"format", "folder", "scale", "facing_y"}}


class CustomSettings(DataSettings):
    """`DATA_CONFIG` of `CustomDataset`."""

    has_conventions = True

    scans: ScanSettings = ScanSettings()
    """How to turn a scan file into the points that the model takes."""

    labels: LabelSettings = LabelSettings()
    """How the boxes and names in the label files differ from pcdet's."""

    held_out: tuple[Span, ...] | None = None
    """The frames to validate on, as `[[first, last], ...]`; the others train. Without it, `ImageSets/<split>.txt`
    lists each split."""

    fov_points_only: bool = False
    """Whether to keep only the points that fall in the camera's image. It applies to data in the KITTI layout."""

    map_class_to_kitti: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)
    """Maps class names to KITTI's, as in `{Vehicle: Car}`. KITTI's AP is then reported for those classes too."""

    @property
    def scan_settings(self) -> ScanSettings:
        """The block `SCANS`."""
        return self.scans

    @property
    def label_settings(self) -> LabelSettings:
        """The block `LABELS`."""
        return self.labels

    @property
    def kitti_names(self) -> Mapping[str, str]:
        """The block `MAP_CLASS_TO_KITTI`."""
        return self.map_class_to_kitti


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
        self._cameras = []
        if settings.fov_points_only:
            self._cameras = [frame.camera for frame in frames]

        frame_labels = [frame.labels or _NO_LABELS for frame in frames]
        box_counts = [len(labels.names) for labels in frame_labels]
        self._box_starts = np.cumsum([0, *box_counts])
        self._stored_boxes = np.concatenate([labels.boxes for labels in frame_labels])
        self._names = self._as_class_names(np.concatenate([labels.names for labels in frame_labels]))
        self._track_ids = _joined_track_ids(frame_labels)
        self._inferred_names = self._warn_of_inferred_names()
        self._origins = self._find_origins()

    def points(self, index: int, rng: Generator | None = None) -> Array:
        """Read the scan, and convert it as `SCANS` says."""
        features = self.settings.point_feature_encoding.src_feature_list
        return self.settings.scans.points(self._read_cloud(index), self.origin(index), features)

    def labels(self, index: int) -> tuple[Array, Array]:
        """Give the boxes and names, converted as `LABELS` says, in the frame of the points."""
        rows = self._rows(index)
        boxes = self.settings.labels.decode(self._stored_boxes[rows])
        boxes = self.settings.scans.mounting.level_boxes(boxes)
        boxes[:, :3] -= self._origins[index]
        return boxes.astype(np.float32), self._names[rows]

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
        camera = self._cameras[index]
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
        name = f"objects_{self.split}"
        folder = prepared(self.root, name, recipe, self.data_files(), self.write_objects, in_place=False)
        return read_database(folder, self.settings.columns)

    @property
    def _stored_columns(self) -> int:
        return self.settings.scans.columns or self.settings.columns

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
        return read_cloud(self.scan_file(index), self._stored_columns, self.settings.scans.fields)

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
        """float64 `[F, 3]`. Those of `each_scan` are prepared, since they need every scan to be read."""
        if self.settings.scans.origin != "each_scan":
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
