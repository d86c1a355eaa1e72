"""nuScenes and Lyft as sources of frames."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from pcdet.console import log
from pcdet.datasets.cache.object_database import ObjectDatabase, collect_objects, read_database
from pcdet.datasets.cache.openpcdet_database import read_openpcdet_databases
from pcdet.datasets.cache.store import prepared
from pcdet.datasets.nuscenes import point_files
from pcdet.datasets.nuscenes.cameras import CameraInfos, cameras_in_openpcdet_infos, cameras_in_tables
from pcdet.datasets.nuscenes.catalogue import Catalogue, find_tables, read_catalogue
from pcdet.datasets.nuscenes.openpcdet_infos import read_openpcdet_infos
from pcdet.datasets.nuscenes.splits import split_scenes
from pcdet.datasets.scene import Scene
from pcdet.datasets.sequences.merging import EarlierScan, merge_scans
from pcdet.datasets.settings import PLAIN_NAME, CameraDataSettings, FeatureSettings
from pcdet.datasets.source import Source, register_dataset
from pcdet.errors import ConfigError, DataError, first_few
from pcdet.io.points import check_scan, read_scan, read_whole_points
from pcdet.structures import Boxes, Camera
from pcdet.structures.geometry import Array

_FEATURES = ("x", "y", "z", "intensity", "timestamp")  # a file's fifth is the ring, which gives way to the time lag
_EGO_RADIUS = 1.0  # metres; in earlier sweeps, the car's own returns would trail behind it


class NuScenesSettings(CameraDataSettings):
    """`DATA_CONFIG` of `NuScenesDataset` and `LyftDataset`."""

    version: str = Field(default="v1.0-trainval", pattern=PLAIN_NAME)
    """The folder of the tables, such as `v1.0-mini`."""

    max_sweeps: int = Field(default=10, ge=1, le=100)
    """The number of scans that are merged into one frame, including the key scan."""

    pred_velocity: bool = True
    """Whether boxes have two more columns: the velocity along x and y, in metres per second."""

    set_nan_velocity_to_zeros: bool = False
    """Whether an unknown velocity counts as 0. Otherwise it is left out of the loss."""

    filter_min_points_in_gt: NonNegativeInt = 0
    """Labels with fewer LiDAR points than this are left out."""

    balanced_resampling: bool = False
    """Whether an epoch draws equally many samples for each class, so that rare classes are seen more often."""

    point_feature_encoding: FeatureSettings = FeatureSettings(src_feature_list=_FEATURES, used_feature_list=_FEATURES)
    """A point has five values: x, y, z, intensity, and how many seconds before the key scan it was taken."""

    ego_radius: NonNegativeFloat = _EGO_RADIUS
    """Earlier sweeps lose their points within so many metres of the sensor, along x and y."""


@register_dataset("NuScenesDataset")
class NuScenesSource(Source):
    """nuScenes (Caesar et al., 2020), where a frame is a labelled key scan merged with the sweeps before it.

    The samples are those of DATA_SPLIT, from the tables; or those of OpenPCDet's files in INFO_PATH, if they exist.

    Attributes:
        infos: The scans, poses and boxes of the samples. From the tables, they include those of other splits.
        rows: `[len(self)]` each frame's row in `infos`.
    """

    Settings = NuScenesSettings
    benchmark = "nuscenes"
    curated = True
    thread_safe = True
    stores_lifted_points = True

    settings: NuScenesSettings

    def __init__(self, settings: NuScenesSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        super().__init__(settings, root, training, class_names)
        if settings.columns != len(_FEATURES):
            raise ConfigError(f"src_feature_list must name five features: {', '.join(_FEATURES)}", fix="correct it")
        self._version_folder = root
        if (root / settings.version).is_dir():
            self._version_folder = root / settings.version
        if not training and settings.version.endswith("test") and self.split == "val":
            self.split = "test"

        info_paths = self._info_paths()
        if info_paths and all(path.is_file() for path in info_paths):
            self._index_files = info_paths
            self.infos = read_openpcdet_infos(info_paths, self._version_folder)
            self.rows = np.arange(len(self.infos.tokens))
            self._scans_folder = self._find_scans_folder()
        else:
            if info_paths:
                self.split = "+".join(_split_to_prepare(path) for path in info_paths)
            self._index_files = sorted(find_tables(root, settings.version).glob("*.json"))
            catalogue = self.catalogue()
            self.infos = catalogue.infos
            self.rows = self._rows_of_split(catalogue)
            self._scans_folder = self._find_scans_folder()
            self.rows = self._rows_of_downloaded_scenes(catalogue.scenes[self.rows])

        self._check_sweep_count()
        self.frame_ids = self.infos.tokens[self.rows].tolist()
        self.labelled = bool(self.infos.labelled[self.rows].all())
        self._camera_infos = self._open_cameras()

    def catalogue(self) -> Catalogue:
        """Open all samples of the tables, with the labels that the metric needs."""
        return read_catalogue(find_tables(self.root, self.settings.version), self.settings.max_sweeps)

    def points(self, index: int, rng: Generator | None = None) -> Array:
        """Merge the key scan with earlier sweeps, which are drawn in random order, or without `rng` are the newest."""
        earlier_sweeps = np.arange(1, self.infos.scans.shape[1])
        if rng is not None:
            earlier_sweeps = rng.permutation(earlier_sweeps)
        key_scan = self._read_sweep(index, 0)
        earlier = [self._read_sweep(index, sweep) for sweep in earlier_sweeps[: self.settings.max_sweeps - 1]]
        return merge_scans(key_scan.points, earlier, self.settings.ego_radius)

    def cameras(self, index: int) -> list[Camera]:
        """With a CAMERA_CONFIG, list the key frame's. They have the released points, if the config asks for those."""
        if self._camera_infos is None:
            return []
        cameras = self._camera_infos.of_sample(self.frame_ids[index], self._scans_folder)
        if not self._reads_point_files:
            return cameras
        row = self.rows[index]
        sweeps = []
        for sweep in range(self.settings.max_sweeps):
            motion = self.infos.lidar_from_scan[row, sweep]
            sweeps.append(point_files.Sweep(self.scan_file(index, sweep), motion, self.infos.lags[row, sweep]))
        return point_files.with_released_points(cameras, sweeps)

    def pose(self, index: int) -> Array:
        """Give the motion from the key scan's frame to the map's."""
        return np.array(self.infos.global_from_lidar[self.rows[index]], float)

    def labels(self, index: int) -> tuple[Array, Array]:
        """Give the boxes and names of the objects that have at least FILTER_MIN_POINTS_IN_GT points."""
        objects = self._all_objects(index)
        count_is_unknown = objects.lidar_points < 0
        kept = (objects.lidar_points >= self.settings.filter_min_points_in_gt) | count_is_unknown
        return self.as_labels(objects.boxes[kept]), objects.names[kept]

    def as_labels(self, boxes: Array) -> Array:
        """Apply SET_NAN_VELOCITY_TO_ZEROS and PRED_VELOCITY to boxes `[M, 9]`."""
        if self.settings.set_nan_velocity_to_zeros:
            boxes = np.nan_to_num(boxes)
        if self.settings.pred_velocity:
            return boxes
        return boxes[:, :7]

    def scan_file(self, index: int, sweep: int = 0) -> Path:
        """Return the file of a frame's key scan, or of the scan that is `sweep` scans before it."""
        return self._scans_folder / self.infos.scans[self.rows[index], sweep].decode()

    def location(self, index: int) -> str:
        """Name the file of the frame's key scan."""
        return str(self.scan_file(index))

    def check_scan(self, index: int) -> None:
        """Each sweep's file is judged by its size, without reading it."""
        for sweep in range(self.settings.max_sweeps):
            self._check_file(self.scan_file(index, sweep))

    def training_indices(self, rng: Generator) -> Array:
        """With BALANCED_RESAMPLING, draw equally often for each class that occurs, from the samples that have it.

        This is the class-balanced sampling of CBGS (Zhu et al., 2019).
        """
        if not self.settings.balanced_resampling:
            return super().training_indices(rng)
        pools = [pool for pool in self._frames_with_each_class() if len(pool) > 0]
        if not pools:
            return super().training_indices(rng)
        draws_for_each_class = sum(len(pool) for pool in pools) // len(pools)
        return np.concatenate([rng.choice(pool, draws_for_each_class) for pool in pools])

    def object_database(self, files: Sequence[str]) -> ObjectDatabase:
        """Open the databases in DB_INFO_PATH if they exist, or else prepare one from this split's merged sweeps.

        A subclass that overrides `points` or `labels` gets the default database of a `Source`.
        """
        if self._reads_frames_unlike(NuScenesSource):
            return super().object_database(files)
        paths = [self._version_folder / name for name in files]
        if paths and all(path.is_file() for path in paths):
            return read_openpcdet_databases(paths, self._version_folder, len(_FEATURES))
        for path in paths:
            if not re.fullmatch(r"(nuscenes|lyft)_dbinfos_\w+\.pkl", path.name):
                raise DataError("the file in DB_INFO_PATH is missing", path=path, fix="remove the key")

        name = f"objects_{self.split}_{self.settings.max_sweeps}sweeps"
        recipe = [self.frame_ids, self.settings.max_sweeps]
        if self.settings.ego_radius != _EGO_RADIUS:
            recipe.append(self.settings.ego_radius)
        folder = prepared(self._version_folder, name, recipe, self.data_files(), self._write_all_objects)
        return read_database(folder, len(_FEATURES))

    def data_files(self) -> list[Path]:
        """List the tables or info files, and the key scans."""
        key_scans = [self.scan_file(index) for index in range(len(self))]
        return [*self._index_files, *key_scans]

    @property
    def _reads_point_files(self) -> bool:
        return self.settings.virtual_points is not None and self.settings.virtual_points.detections_2d is None

    def _open_cameras(self) -> CameraInfos | None:
        if self.settings.camera_settings is None:
            return None
        if self._reads_point_files:
            folder = point_files.point_file(self.scan_file(0)).parent
            fix = "name a 2D detector's COCO file as DATA_CONFIG.VIRTUAL_POINTS.DETECTIONS_2D"
            if not folder.is_dir():
                raise DataError("MSMDFusion's point files are missing", path=folder, fix=f"unpack them there, or {fix}")
            if len(self.class_names) != point_files.CLASSES:
                raise ConfigError("MSMDFusion's point files are for nuScenes' ten classes", fix=fix)
        if self._index_files[0].suffix == ".json":
            return cameras_in_tables(self._index_files[0].parent)
        return cameras_in_openpcdet_infos(self._index_files, self._version_folder)

    def _write_all_objects(self, folder: Path) -> None:
        """Store every object with its velocity, so that one database serves all settings of the labels."""

        def read(index: int) -> tuple[Scene, None]:
            objects = self._all_objects(index)
            return Scene(self.frame_ids[index], self.points(index), objects.boxes, objects.names), None

        collect_objects(folder, len(self), read, self.map_frames)

    def _info_paths(self) -> list[Path]:
        """The files in INFO_PATH. The name of a single, usual one follows a changed DATA_SPLIT."""
        names = list(self.info_files)
        usual_ending = f"_{self.default_split}.pkl"
        if len(names) == 1 and names[0].endswith(usual_ending):
            names = [f"{names[0].removesuffix(usual_ending)}_{self.split}.pkl"]
        return [self._version_folder / name for name in names]

    def _rows_of_split(self, catalogue: Catalogue) -> Array:
        scenes = []
        for split in self.split.split("+"):
            scenes += split_scenes(split, self.settings.version, (self.root, self._version_folder))
        rows = np.flatnonzero(np.isin(catalogue.scenes, scenes))
        if len(rows) == 0:
            present = first_few(np.unique(catalogue.scenes).tolist())
            problem = f"no scene is in the split {self.split}; the tables have {present}"
            fix = f"list its scene names in ImageSets/{self.split}.txt"
            raise DataError(problem, path=self._version_folder, fix=fix)
        return rows

    def _rows_of_downloaded_scenes(self, scenes: Array) -> Array:
        """Leave out the scenes that have no key scan at all, since the download comes in archives of whole scenes.

        `scenes` names that of each row. A scene that lacks only some scans stays, so that those are reported.
        """
        present: set[str] = set()
        for index, scene in enumerate(scenes.tolist()):
            if scene not in present and self.scan_file(index).is_file():
                present.add(scene)
        absent = sorted(set(scenes.tolist()) - present)
        if not present or not absent:  # without any, the path is more likely wrong
            return self.rows
        rows = self.rows[np.isin(scenes, list(present))]
        log.warning(
            f"{self.split}: {len(present)} of {len(present) + len(absent)} scenes are in {self._scans_folder}, with "
            f"{len(rows):,} samples. Those without scans are left out, so no score is that of the whole split: "
            f"{first_few(absent)}"
        )
        return rows

    def _read_file(self, path: Path) -> Array:
        """One file's points, `[N, 5]`."""
        return read_scan(path, len(_FEATURES))

    def _check_file(self, path: Path) -> None:
        check_scan(path, len(_FEATURES))

    def _check_sweep_count(self) -> None:
        stored = self.infos.scans.shape[1]
        if stored < self.settings.max_sweeps:
            problem = f"the file has {stored} sweeps for each sample, but MAX_SWEEPS is {self.settings.max_sweeps}"
            raise DataError(problem, path=self._index_files[0], fix="remove INFO_PATH, so that pcdet reads the tables")

    def _find_scans_folder(self) -> Path:
        """OpenPCDet's layout has `samples/` in the version's folder, and the download has it beside that."""
        first_scan = self.infos.scans[self.rows[0], 0].decode()
        top_folder = first_scan.partition("/")[0]
        if not (self._version_folder / top_folder).exists() and (self.root / top_folder).exists():
            return self.root
        return self._version_folder

    def _read_sweep(self, index: int, sweep: int) -> EarlierScan:
        """One scan `[N, 4]`, without the ring."""
        row = self.rows[index]
        points = self._read_file(self.scan_file(index, sweep))[:, :4]
        return EarlierScan(points, self.infos.lidar_from_scan[row, sweep], self.infos.lags[row, sweep])

    def _all_objects(self, index: int) -> Boxes[Array]:
        """A copy of the frame's boxes `[M, 9]`, with their `names` and `lidar_points`."""
        infos = self.infos
        row = self.rows[index]
        box_rows = slice(infos.box_starts[row], infos.box_starts[row + 1])
        stored = Boxes(infos.boxes[box_rows], names=infos.names[box_rows], lidar_points=infos.lidar_points[box_rows])
        return stored.map(np.array)

    def _frames_with_each_class(self) -> list[Array]:
        """For each of `class_names`, the indices of the frames that have such an object."""
        index_of_row = np.full(len(self.infos.tokens), -1)
        index_of_row[self.rows] = np.arange(len(self))
        frame_of_box = index_of_row.repeat(np.diff(self.infos.box_starts))
        in_split = frame_of_box >= 0
        return [np.unique(frame_of_box[(self.infos.names == name) & in_split]) for name in self.class_names]


@register_dataset("LyftDataset")
class LyftSource(NuScenesSource):
    """Lyft Level 5. It has nuScenes' tables but classes of its own, so nuScenes' metric does not apply."""

    benchmark = "lidar"

    def _read_file(self, path: Path) -> Array:
        if _ends_within_a_point(path):
            return read_whole_points(path, len(_FEATURES))
        return super()._read_file(path)

    def _check_file(self, path: Path) -> None:
        if _ends_within_a_point(path):
            log.warning(f"{path}: the last point has only three of its values, and is left out")
        else:
            super()._check_file(path)


def _ends_within_a_point(path: Path) -> bool:
    """One scan of Lyft's download ends after the x, y and z of its last point. Any other cut is damage."""
    value_bytes = 4
    return path.is_file() and path.stat().st_size % (len(_FEATURES) * value_bytes) == 3 * value_bytes


def _split_to_prepare(missing: Path) -> str:
    """pcdet can stand in for a missing info file only if the file's name tells its split."""
    match = re.fullmatch(r"(?:nuscenes|lyft)_infos_(?:\d+sweeps_)?(.+)\.pkl", missing.name)
    if match is None:
        fix = "remove INFO_PATH, and pcdet reads the tables"
        raise DataError("the file in INFO_PATH is missing", path=missing, fix=fix)
    return match[1]
