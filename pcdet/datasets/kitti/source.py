"""KITTI as a source of frames."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.random import Generator

from pcdet.config.settings import Settings
from pcdet.console import log
from pcdet.datasets.cache.object_database import ObjectDatabase, read_openpcdet_database
from pcdet.datasets.kitti import openpcdet_infos, virtual_points
from pcdet.datasets.kitti.infos import Infos
from pcdet.datasets.kitti.preparation import frame_file, split_database, split_infos
from pcdet.datasets.kitti.splits import frames_folder
from pcdet.datasets.scene import Scene
from pcdet.datasets.settings import DataSettings
from pcdet.datasets.source import Source, register_dataset
from pcdet.errors import ConfigError, DataError
from pcdet.io.points import check_scan, read_scan
from pcdet.structures.geometry import Array


class VirtualPoints(Settings):
    depth_maps: str | None = None  # a folder of 16-bit PNGs; a relative one is under training/ or testing/


class KittiSettings(DataSettings):
    virtual_points: VirtualPoints | None = None
    train_rename: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)
    fov_points_only: bool = True
    get_item_list: tuple[Literal["points"], ...] = ("points",)


@register_dataset("KittiDataset")
class KittiSource(Source):
    """The frames of DATA_SPLIT, or of the files in INFO_PATH where the config names them.

    A file of OpenPCDet is used if it exists and is current. Otherwise pcdet prepares the split in its name.
    """

    Settings = KittiSettings
    benchmark = "kitti"
    curated = True
    thread_safe = True
    settings: KittiSettings

    def __init__(self, settings: KittiSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        super().__init__(settings, root, training, class_names)
        self._outdated: set[str] = set()  # the splits whose OpenPCDet files no longer match the data
        files = settings.info_path.train if training else settings.info_path.test
        if files == (f"kitti_infos_{'train' if training else 'val'}.pkl",):
            files = (f"kitti_infos_{self.split}.pkl",)  # the usual name follows a changed DATA_SPLIT
        elif files:
            self.split = "+".join(_split_of(name) or self.split for name in files)
        parts = [self._named_infos(name) for name in files] or [split_infos(root, self.split)]
        self.infos = parts[0] if len(parts) == 1 else Infos.pack([frame for part in parts for frame in part])
        self.frame_ids = self.infos.frame_ids.tolist()
        self.labelled = bool(self.infos.labelled.all())
        self._renamed = settings.train_rename if training else {}
        self._virtual: dict[str, Path] = {}
        if settings.virtual_points:
            if settings.point_feature_encoding.src_feature_list != virtual_points.FEATURES:
                raise ConfigError(
                    "VIRTUAL_POINTS changes the features", fix=f"list {', '.join(virtual_points.FEATURES)}"
                )
            self._virtual = virtual_points.virtual_folders(
                root, self.split, self.infos, settings.virtual_points.depth_maps
            )

    def _named_infos(self, name: str) -> Infos:
        path, split = self.root / name, _split_of(name)
        if not path.exists():
            return split_infos(self.root, split or _missing(path, "INFO_PATH"))
        frames = openpcdet_infos.read_frames(path, frames_folder(self.root, split or self.split))
        if split and (changed := openpcdet_infos.outdated_by(path, frames, self.root, split)):
            log.warning(f"{path} no longer matches {changed}, so the split is prepared afresh")
            self._outdated.add(split)
            return split_infos(self.root, split)
        return Infos.pack(frames)

    def object_database(self, files: Sequence[str]) -> ObjectDatabase:
        if files and not self._virtual:
            database = ObjectDatabase.concatenate([self._named_database(name) for name in files])
        else:
            database = self._database(self.split, self.infos)
        return dataclasses.replace(database, names=self._as_classes(database.names)) if self._renamed else database

    def _named_database(self, name: str) -> ObjectDatabase:
        path, split = self.root / name, _split_of(name)
        if path.exists() and split not in self._outdated:
            return read_openpcdet_database(path, self.root, self.settings.columns)
        split = split or _missing(path, "DB_INFO_PATH")
        return self._database(split, self.infos if split == self.split else split_infos(self.root, split))

    def _database(self, split: str, infos: Infos) -> ObjectDatabase:
        name = f"objects_{'virtual_' * bool(self._virtual)}{split}"
        scans = [self._file(infos, i) for i in range(len(infos))]
        return split_database(self.root, name, infos, scans, self._read_scan, self.settings.columns)

    def _file(self, infos: Infos, index: int) -> Path:
        subset, frame_id = str(infos.subsets[index]), str(infos.frame_ids[index])
        return (
            self._virtual[subset] / f"{frame_id}.npy"
            if self._virtual
            else frame_file(self.root / subset, "velodyne", frame_id)
        )

    def _read_scan(self, path: Path) -> Array:
        return virtual_points.read_virtual_scan(path) if self._virtual else read_scan(path, self.settings.columns)

    def _as_classes(self, names: Array) -> Array:
        return np.array([self._renamed.get(name, name) for name in names.tolist()], str)

    def scan_file(self, index: int) -> Path:
        return self._file(self.infos, index)

    def location(self, index: int) -> str:
        return str(self.scan_file(index))

    def check_scan(self, index: int) -> None:
        if self._virtual:
            self.points(index)
        else:
            check_scan(self.scan_file(index), self.settings.columns)

    def points(self, index: int, rng: Generator | None = None) -> Array:
        return self._read_scan(self.scan_file(index))

    def labels(self, index: int) -> tuple[Array, Array]:
        frame = self.infos[index]
        return frame.boxes, self._as_classes(frame.boxed_objects.names)

    def make_scene(self, index: int, points: Array) -> Scene:
        frame = self.infos[index]
        ground = None if np.isnan(frame.plane[0]) else frame.camera.lidar_plane(frame.plane)
        names = self._as_classes(frame.boxed_objects.names)
        return Scene(frame.frame_id, points, frame.boxes, names, ground, frame.camera.image_from_lidar)

    def crop_to_view(self, index: int, scene: Scene) -> Scene:
        if not self.settings.fov_points_only:
            return scene
        return scene.keep_points(self.infos[index].camera.sees(scene.points))

    def as_labels(self, boxes: Array) -> Array:
        return boxes[:, :7]

    @property
    def frames_with_ground(self) -> int:
        return int(np.isfinite(self.infos.planes[:, 0]).sum())


def _split_of(name: str) -> str | None:
    match = re.fullmatch(r"kitti_(?:db)?infos_([^/\\]+)\.pkl", name)
    return match[1] if match else None


def _missing(path: Path, key: str) -> str:
    raise DataError(f"the file in {key} is missing", path=path, fix=f"remove {key}, and pcdet prepares DATA_SPLIT")
