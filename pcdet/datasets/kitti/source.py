"""KITTI as a source of frames."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.random import Generator

from pcdet.console import log
from pcdet.datasets.cache.object_database import ObjectDatabase
from pcdet.datasets.cache.openpcdet_database import read_openpcdet_databases
from pcdet.datasets.cameras.settings import VirtualPointSettings
from pcdet.datasets.kitti import openpcdet_infos, virtual_points
from pcdet.datasets.kitti.infos import Infos
from pcdet.datasets.kitti.preparation import frame_file, image_folder, split_database, split_infos
from pcdet.datasets.kitti.splits import frames_folder
from pcdet.datasets.scene import Scene
from pcdet.datasets.settings import CameraDataSettings
from pcdet.datasets.source import Source, register_dataset
from pcdet.errors import ConfigError, DataError
from pcdet.io.images import find_image
from pcdet.io.points import check_scan, read_scan
from pcdet.structures import Camera
from pcdet.structures.geometry import Array


class KittiVirtualPointSettings(VirtualPointSettings):
    """`DATA_CONFIG.VIRTUAL_POINTS`: MSMDFusion's with `DETECTIONS_2D`, and otherwise VirConv's."""

    depth_maps: str | None = None
    """A folder of 16-bit PNGs that hold 256 times the depth in metres; a relative one is under `training/` or
    `testing/`. Without it, the files in `velodyne_depth/` are used, or else the depth is completed from the scan."""


class KittiSettings(CameraDataSettings):
    """`DATA_CONFIG` of `KittiDataset`."""

    virtual_points: KittiVirtualPointSettings | None = None
    """With this block, the pixels of a depth map are added to each scan as points, as VirConv needs. If it names
    `DETECTIONS_2D`, those are lifted instead, as MSMDFusion needs."""

    train_rename: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)
    """Labels to train on under another name, as in `{Van: Car}`. Evaluation keeps their own names."""

    fov_points_only: bool = True
    """Whether to keep only the points that fall in the camera's image, since nothing else is labelled."""

    get_item_list: tuple[Literal["points"], ...] = ("points",)
    """What to load for each frame. Only `points` is implemented."""

    @property
    def lifting_settings(self) -> VirtualPointSettings | None:
        """The block `VIRTUAL_POINTS`, if it is MSMDFusion's."""
        if self.virtual_points is None or self.virtual_points.detections_2d is None:
            return None
        return self.virtual_points

    @property
    def adds_virtual_points(self) -> bool:
        """Whether scans have VirConv's virtual points among their own."""
        return self.virtual_points is not None and self.lifting_settings is None


@register_dataset("KittiDataset")
class KittiSource(Source):
    """The KITTI 3D object benchmark (Geiger et al., 2012), and other data in its layout.

    The frames are those of DATA_SPLIT, or of the files in INFO_PATH where the config names them. A file of OpenPCDet
    is used if it exists and is current. Otherwise pcdet prepares the split in its name.

    Attributes:
        infos: Each frame's calibration, labels and road plane.
    """

    Settings = KittiSettings
    benchmark = "kitti"
    curated = True
    thread_safe = True

    settings: KittiSettings

    def __init__(self, settings: KittiSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        super().__init__(settings, root, training, class_names)
        info_files = self.info_files
        if info_files == (f"kitti_infos_{self.default_split}.pkl",):
            info_files = (f"kitti_infos_{self.split}.pkl",)  # the usual name follows a changed DATA_SPLIT
        elif info_files:
            self.split = "+".join(_split_in_name(name) or self.split for name in info_files)

        self._outdated_splits: set[str] = set()  # those whose files of OpenPCDet do not match the data any more
        if info_files:
            self.infos = Infos.concatenate([self._infos_named(name) for name in info_files])
        else:
            self.infos = split_infos(root, self.split)
        self.frame_ids = self.infos.frame_ids.tolist()
        self.labelled = bool(self.infos.labelled.all())
        self._virtual_folders = self._find_virtual_points()

    def points(self, index: int, rng: Generator | None = None) -> Array:
        """Read the whole scan, with its virtual points if the config asks for them."""
        return self._read_scan(self.scan_file(index))

    def labels(self, index: int) -> tuple[Array, Array]:
        """Give the boxes and names of all objects but the DontCare regions."""
        frame = self.infos[index]
        return frame.boxes, self._renamed(frame.boxed_objects.names)

    def make_scene(self, index: int, points: Array) -> Scene:
        """Add the road plane, if the frame has one."""
        plane = self.infos.planes[index]
        ground = None
        if not np.isnan(plane[0]):
            ground = self.infos.camera(index).lidar_plane(plane)
        return super().make_scene(index, points).replace(ground=ground)

    def cameras(self, index: int) -> list[Camera]:
        """Give the one that the labels refer to. Without a CAMERA_CONFIG it has its matrix, and no image."""
        camera = Camera(self.infos.camera(index).image_from_lidar, name="image_2")
        if self.settings.camera_settings is None:
            return [camera]
        folder = self.root / str(self.infos.subsets[index])
        frame_id = self.frame_ids[index]
        image = find_image(image_folder(folder), frame_id)
        return [camera.replace(image=image, calibration_file=frame_file(folder, "calib", frame_id))]

    def crop_to_view(self, index: int, scene: Scene) -> Scene:
        """With FOV_POINTS_ONLY, keep the points that fall in the image."""
        if not self.settings.fov_points_only:
            return scene
        return scene.keep_points(self.infos.camera(index).sees(scene.points))

    def scan_file(self, index: int) -> Path:
        """Return the file of a frame's points."""
        return self._scan_file_in(self.infos, index)

    def location(self, index: int) -> str:
        """Name the frame's file of points."""
        return str(self.scan_file(index))

    def check_scan(self, index: int) -> None:
        """A plain scan is judged by its size, without reading it."""
        if self._virtual_folders:
            self.points(index)
        else:
            check_scan(self.scan_file(index), self.settings.columns)

    def object_database(self, files: Sequence[str]) -> ObjectDatabase:
        """Open the databases in DB_INFO_PATH, or else prepare one from this split's files, with KITTI's difficulties.

        With virtual points it is always prepared, since OpenPCDet's has none. A subclass that overrides `points` or
        `labels` gets the default database of a `Source`, in which every object counts as easy.
        """
        if self._reads_frames_unlike(KittiSource):
            return super().object_database(files)
        if files and not self._virtual_folders:
            database = ObjectDatabase.concatenate([self._database_named(name) for name in files])
        else:
            database = self._prepared_database(self.split, self.infos)
        if self.training and self.settings.train_rename:
            database = dataclasses.replace(database, names=self._renamed(database.names))
        return database

    def as_labels(self, boxes: Array) -> Array:
        """KITTI has no velocities."""
        return boxes[:, :7]

    @property
    def frames_with_ground(self) -> int:
        """The number of frames that have a file in `planes/`."""
        return int(np.isfinite(self.infos.planes[:, 0]).sum())

    def _infos_named(self, name: str) -> Infos:
        """The frames of one entry of INFO_PATH."""
        path = self.root / name
        split = _split_in_name(name)
        if not path.exists():
            return split_infos(self.root, _split_to_prepare(path, split, "INFO_PATH"))
        frames = openpcdet_infos.read_frames(path, frames_folder(self.root, split or self.split))
        if split is not None:
            changed_file = openpcdet_infos.outdated_by(path, frames, self.root, split)
            if changed_file is not None:
                log.warning(f"{path} does not match {changed_file}, so the split is prepared afresh")
                self._outdated_splits.add(split)
                return split_infos(self.root, split)
        return Infos.pack(frames)

    def _database_named(self, name: str) -> ObjectDatabase:
        """The objects of one entry of DB_INFO_PATH."""
        path = self.root / name
        split = _split_in_name(name)
        if path.exists() and split not in self._outdated_splits:
            return read_openpcdet_databases([path], self.root, self.settings.columns)
        split = _split_to_prepare(path, split, "DB_INFO_PATH")
        if split == self.split:
            return self._prepared_database(split, self.infos)
        return self._prepared_database(split, split_infos(self.root, split))

    def _prepared_database(self, split: str, infos: Infos) -> ObjectDatabase:
        if self._virtual_folders:
            name = f"objects_virtual_{split}"
        else:
            name = f"objects_{split}"
        scans = [self._scan_file_in(infos, index) for index in range(len(infos))]
        return split_database(self.root, name, infos, scans, self._read_scan, self.settings.columns)

    def _find_virtual_points(self) -> dict[str, Path]:
        """The folder of scans with virtual points for each subset. It is empty without VIRTUAL_POINTS."""
        if self.settings.virtual_points is None or not self.settings.adds_virtual_points:
            return {}
        if self.settings.point_feature_encoding.src_feature_list != virtual_points.FEATURES:
            raise ConfigError("VIRTUAL_POINTS changes the features", fix=f"list {', '.join(virtual_points.FEATURES)}")
        depth_maps = self.settings.virtual_points.depth_maps
        return virtual_points.virtual_folders(self.root, self.split, self.infos, depth_maps)

    def _scan_file_in(self, infos: Infos, index: int) -> Path:
        subset = str(infos.subsets[index])
        frame_id = str(infos.frame_ids[index])
        if self._virtual_folders:
            return self._virtual_folders[subset] / f"{frame_id}.npy"
        return frame_file(self.root / subset, "velodyne", frame_id)

    def _read_scan(self, path: Path) -> Array:
        if self._virtual_folders:
            return virtual_points.read_virtual_scan(path)
        return read_scan(path, self.settings.columns)

    def _renamed(self, names: Array) -> Array:
        """Apply TRAIN_RENAME, in training only."""
        new_names = names.tolist()
        if self.training:
            new_names = [self.settings.train_rename.get(name, name) for name in new_names]
        return np.array(new_names, str)


def _split_in_name(name: str) -> str | None:
    """`kitti_infos_val.pkl` and `kitti_dbinfos_val.pkl` give `val`. A name of another form gives None."""
    match = re.fullmatch(r"kitti_(?:db)?infos_([^/\\]+)\.pkl", name)
    if match is None:
        return None
    return match[1]


def _split_to_prepare(path: Path, split: str | None, key: str) -> str:
    """pcdet can stand in for a missing file of OpenPCDet only if the file's name tells its split."""
    if split is None:
        raise DataError(f"the file in {key} is missing", path=path, fix=f"remove {key}, and pcdet prepares DATA_SPLIT")
    return split
