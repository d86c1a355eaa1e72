"""nuScenes as a source of frames."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.random import Generator
from pydantic import Field, NonNegativeInt

from pcdet.datasets.cache.object_database import ObjectDatabase, collect_objects, read_database, read_openpcdet_database
from pcdet.datasets.cache.store import prepared
from pcdet.datasets.nuscenes.catalogue import Catalogue, find_tables, read_catalogue
from pcdet.datasets.nuscenes.infos import read_openpcdet_infos
from pcdet.datasets.nuscenes.splits import split_scenes
from pcdet.datasets.scene import Scene
from pcdet.datasets.settings import DataSettings, FeatureSettings
from pcdet.datasets.source import Source, register_dataset
from pcdet.errors import ConfigError, DataError, first_few
from pcdet.io.points import check_scan, read_scan
from pcdet.structures.geometry import Array, transform_points

_COLUMNS = ("x", "y", "z", "intensity", "timestamp")  # a file's fifth is the ring, which gives way to the time lag
_EGO_RADIUS = 1.0  # metres; in earlier scans, the car's own returns would trail behind it


class NuScenesSettings(DataSettings):
    version: str = Field(default="v1.0-trainval", pattern=r"^[^/\\]+$")
    max_sweeps: int = Field(default=10, ge=1, le=100)  # the key scan included
    pred_velocity: bool = True
    set_nan_velocity_to_zeros: bool = False
    filter_min_points_in_gt: NonNegativeInt = 0
    balanced_resampling: bool = False
    point_feature_encoding: FeatureSettings = FeatureSettings(src_feature_list=_COLUMNS, used_feature_list=_COLUMNS)
    camera_config: Literal[None] = None


@register_dataset("NuScenesDataset")
class NuScenesSource(Source):
    """The samples of DATA_SPLIT, from the tables; or those of OpenPCDet's files in INFO_PATH, if they exist."""

    Settings = NuScenesSettings
    benchmark = "nuscenes"
    curated = True
    thread_safe = True
    settings: NuScenesSettings

    def __init__(self, settings: NuScenesSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        super().__init__(settings, root, training, class_names)
        if settings.columns != len(_COLUMNS):
            raise ConfigError(f"src_feature_list must name five features: {', '.join(_COLUMNS)}", fix="correct it")
        self._folder = folder = root / settings.version if (root / settings.version).is_dir() else root
        names = settings.info_path.train if training else settings.info_path.test
        if not training and settings.version.endswith("test") and self.split == "val":
            self.split = "test"
        names = _following(self.split, names, usual="train" if training else "val")
        if names and all((folder / name).is_file() for name in names):
            self._origin = [folder / name for name in names]
            self.infos = read_openpcdet_infos(self._origin, folder)
            self.rows = np.arange(len(self.infos.tokens))
        else:
            self.split = "+".join(_split_of(folder / name) for name in names) or self.split
            self._origin = sorted(find_tables(root, settings.version).glob("*.json"))
            self.infos, self.rows = (catalogue := self.catalogue()).infos, self._rows_in(catalogue)
        if (stored := self.infos.scans.shape[1]) < settings.max_sweeps:
            problem = f"the file has {stored} sweeps for each sample, but MAX_SWEEPS is {settings.max_sweeps}"
            raise DataError(problem, path=self._origin[0], fix="remove INFO_PATH, so that pcdet reads the tables")
        self.frame_ids = self.infos.tokens[self.rows].tolist()
        self.labelled = bool(self.infos.labelled[self.rows].all())
        top = self.infos.scans[self.rows[0], 0].decode().partition("/")[0]
        self._scans_folder = folder if (folder / top).exists() or not (root / top).exists() else root

    def catalogue(self) -> Catalogue:
        return read_catalogue(find_tables(self.root, self.settings.version), self.settings.max_sweeps)

    def _rows_in(self, catalogue: Catalogue) -> Array:
        version, folders = self.settings.version, (self.root, self._folder)
        scenes = [scene for split in self.split.split("+") for scene in split_scenes(split, version, folders)]
        if len(rows := np.flatnonzero(np.isin(catalogue.scenes, scenes))) == 0:
            present = first_few(np.unique(catalogue.scenes).tolist())
            problem = f"no scene is in the split {self.split}; the tables have {present}"
            raise DataError(problem, path=self._folder, fix=f"list its scene names in ImageSets/{self.split}.txt")
        return rows

    def scan_file(self, index: int, sweep: int = 0) -> Path:
        return self._scans_folder / self.infos.scans[self.rows[index], sweep].decode()

    def location(self, index: int) -> str:
        return str(self.scan_file(index))

    def check_scan(self, index: int) -> None:
        for sweep in range(self.settings.max_sweeps):
            check_scan(self.scan_file(index, sweep), len(_COLUMNS))

    def points(self, index: int, rng: Generator | None = None) -> Array:
        """The key scan, then the earlier ones: drawn in random order, or without `rng` the newest."""
        row, earlier = self.rows[index], np.arange(1, self.infos.scans.shape[1])
        clouds = []
        for sweep in (0, *(earlier if rng is None else rng.permutation(earlier))[: self.settings.max_sweeps - 1]):
            points = read_scan(self.scan_file(index, sweep), len(_COLUMNS))
            if sweep:
                points = points.compress(
                    (np.abs(points[:, 0]) >= _EGO_RADIUS) | (np.abs(points[:, 1]) >= _EGO_RADIUS), 0
                )
                points[:, :3] = transform_points(self.infos.lidar_from_scan[row, sweep], points[:, :3])
            points[:, 4] = self.infos.lags[row, sweep]
            clouds.append(points)
        return np.concatenate(clouds)

    def labels(self, index: int) -> tuple[Array, Array]:
        boxes, names, points = self._objects(index)
        kept = (points >= self.settings.filter_min_points_in_gt) | (points < 0)
        return self.as_labels(boxes[kept]), names[kept]

    def _objects(self, index: int) -> tuple[Array, Array, Array]:
        infos, own = self.infos, slice(*self.infos.box_starts[self.rows[index] :][:2])
        return np.array(infos.boxes[own]), np.array(infos.names[own]), np.array(infos.lidar_points[own])

    def as_labels(self, boxes: Array) -> Array:
        boxes = np.nan_to_num(boxes) if self.settings.set_nan_velocity_to_zeros else boxes
        return boxes if self.settings.pred_velocity else boxes[:, :7]

    def training_indices(self, rng: Generator) -> Array:
        """With BALANCED_RESAMPLING, equally many draws for each class that occurs, from the samples that have it."""
        if not self.settings.balanced_resampling:
            return super().training_indices(rng)
        index_of = np.full(len(self.infos.tokens), -1)
        index_of[self.rows] = np.arange(len(self))
        owners = index_of.repeat(np.diff(self.infos.box_starts))
        pools = [np.unique(owners[(self.infos.names == name) & (owners >= 0)]) for name in self.class_names]
        pools = [pool for pool in pools if len(pool)]
        draws = [rng.choice(pool, sum(map(len, pools)) // len(pools)) for pool in pools]
        return np.concatenate(draws) if draws else super().training_indices(rng)

    def object_database(self, files: Sequence[str]) -> ObjectDatabase:
        paths, columns = [self._folder / name for name in files], len(_COLUMNS)
        if paths and all(path.is_file() for path in paths):
            return ObjectDatabase.concatenate([read_openpcdet_database(path, self._folder, columns) for path in paths])
        for path in (path for path in paths if not re.fullmatch(r"(nuscenes|lyft)_dbinfos_\w+\.pkl", path.name)):
            raise DataError("the file in DB_INFO_PATH is missing", path=path, fix="remove the key")

        def read(index: int) -> tuple[Scene, None]:
            return Scene(self.frame_ids[index], self.points(index), *self._objects(index)[:2]), None

        recipe = [self.frame_ids, self.settings.max_sweeps]
        inputs = [*self._origin, *map(self.scan_file, range(len(self)))]
        name = f"objects_{self.split}_{self.settings.max_sweeps}sweeps"
        folder = prepared(self._folder, name, recipe, inputs, lambda target: collect_objects(target, len(self), read))
        return read_database(folder, columns)


@register_dataset("LyftDataset")
class LyftSource(NuScenesSource):
    """The same tables, with classes of its own, so that nuScenes' metric does not apply."""

    benchmark = "lidar"


def _following(split: str, names: tuple[str, ...], usual: str) -> tuple[str, ...]:
    """The usual file's name follows a changed DATA_SPLIT."""
    return (re.sub(rf"_{usual}\.pkl$", lambda _: f"_{split}.pkl", names[0]),) if len(names) == 1 else names


def _split_of(missing: Path) -> str:
    if match := re.fullmatch(r"(?:nuscenes|lyft)_infos_(?:\d+sweeps_)?(.+)\.pkl", missing.name):
        return match[1]
    raise DataError(
        "the file in INFO_PATH is missing", path=missing, fix="remove INFO_PATH, and pcdet reads the tables"
    )
