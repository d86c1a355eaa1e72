"""A folder of the user's own as a source of frames. Nothing is ever written into it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator

from pcdet.datasets.cache.object_database import ObjectDatabase, collect_objects, read_database
from pcdet.datasets.cache.parallel import in_parallel
from pcdet.datasets.cache.store import digest, prepared, read_arrays, write_arrays
from pcdet.datasets.conventions import LabelSettings, ScanSettings
from pcdet.datasets.custom.project import read_project
from pcdet.datasets.custom.splits import Span, split_frames
from pcdet.datasets.scene import Scene
from pcdet.datasets.settings import DataSettings
from pcdet.datasets.source import Source, register_dataset
from pcdet.errors import ConfigError, DataError
from pcdet.io.labels.boxes import Labels, name_key
from pcdet.io.scans import Cloud, read_cloud
from pcdet.structures.geometry import Array

_UNLABELLED = Labels(np.zeros((0, 7)), np.zeros(0, str))


class CustomSettings(DataSettings):
    has_conventions = True

    scans: ScanSettings = ScanSettings()
    labels: LabelSettings = LabelSettings()
    held_out: tuple[Span, ...] | None = None
    fov_points_only: bool = False  # in the KITTI layout
    map_class_to_kitti: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)

    @property
    def scan_settings(self) -> ScanSettings:
        return self.scans

    @property
    def label_settings(self) -> LabelSettings:
        return self.labels

    @property
    def kitti_names(self) -> Mapping[str, str]:
        return self.map_class_to_kitti


@dataclass(frozen=True)
class _Origins:
    origins: Array  # [F, 3]


@register_dataset("CustomDataset")
class CustomSource(Source):
    """Labels are read afresh at each start, so OpenPCDet's info files and object database are not needed."""

    Settings = CustomSettings
    thread_safe = True
    settings: CustomSettings

    def __init__(self, settings: CustomSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        super().__init__(settings, root, training, class_names)
        files = settings.info_path.train if training else settings.info_path.test
        if files and files != (f"custom_infos_{'train' if training else 'val'}.pkl",):
            self.split = "+".join(map(_split_of, files))
        project = read_project(root)
        frames = [own for split in self.split.split("+") for own in split_frames(project, split, settings.held_out)]
        self.frame_ids, self.labelled = [own.frame_id for own in frames], frames[0].labels is not None
        self._scans = [str(own.scan) for own in frames]
        self._label_files = [str(own.label_file or "") for own in frames]
        self._cameras = [frame.camera if settings.fov_points_only else None for frame in frames]
        labels = [frame.labels or _UNLABELLED for frame in frames]
        self._starts = np.cumsum([0, *(len(own.names) for own in labels)])
        self._stored_boxes = np.concatenate([own.boxes for own in labels])
        self._names = self._as_classes(np.concatenate([own.names for own in labels]))
        self._origins = self._find_origins()

    def _as_classes(self, names: Array) -> Array:
        """In the spelling of CLASS_NAMES, after LABELS.RENAME."""
        spelling = {name_key(name): name for name in self.class_names}
        renamed = {name_key(old): new for old, new in self.settings.labels.rename.items()}
        distinct, places = np.unique(names, return_inverse=True)
        targets = [renamed.get(name_key(name), name) for name in distinct.tolist()]
        spelt = [own if own in self.class_names else spelling.get(name_key(own), own) for own in targets]
        return np.array(spelt, str)[places]

    def _find_origins(self) -> Array:
        if self.settings.scans.origin != "each_scan":
            return np.tile(np.array(self.settings.scans.origin, float), (len(self), 1))

        def origin_of(index: int) -> Array:
            try:
                return self.settings.scans.origin_of(self.cloud(index))
            except DataError:  # whoever loads that frame reports it
                return np.zeros(3)

        def make(target: Path) -> None:
            write_arrays(target, origins=np.array(list(in_parallel(origin_of, range(len(self)), "Centring scans"))))

        recipe, scans = [self._scans, self._columns], map(Path, self._scans)
        folder = prepared(self.root, f"origins_{self.split}", recipe, scans, make, in_place=False)
        return read_arrays(folder, _Origins)["origins"]

    @property
    def _columns(self) -> int:
        return self.settings.scans.columns or self.settings.columns

    def scan_file(self, index: int) -> Path:
        return Path(self._scans[index])

    def label_file(self, index: int) -> Path | None:
        return Path(self._label_files[index]) if self._label_files[index] else None

    def cloud(self, index: int) -> Cloud:
        return read_cloud(self.scan_file(index), self._columns)

    def origin(self, index: int) -> Array:
        return np.array(self._origins[index])

    def location(self, index: int) -> str:
        return str(self.scan_file(index))

    def check_scan(self, index: int) -> None:
        self.cloud(index)

    def points(self, index: int, rng: Generator | None = None) -> Array:
        features = self.settings.point_feature_encoding.src_feature_list
        return self.settings.scans.points(self.cloud(index), self.origin(index), features)

    def labels(self, index: int) -> tuple[Array, Array]:
        rows = slice(*self._starts[index : index + 2])
        boxes = self.settings.labels.decode(self._stored_boxes[rows])
        boxes[:, :3] -= self._origins[index]
        return boxes.astype(np.float32), self._names[rows]

    def crop_to_view(self, index: int, scene: Scene) -> Scene:
        camera = self._cameras[index]
        if camera is None:
            return scene
        return scene.keep_points(camera.sees(scene.points[:, :3] + self.origin(index).astype(np.float32)))

    def object_database(self, files: Sequence[str]) -> ObjectDatabase:
        def read(index: int) -> tuple[Scene, None]:
            return Scene(self.frame_ids[index], self.points(index), *self.labels(index)), None

        settings = self.settings.model_dump(include={"scans", "labels", "point_feature_encoding"})
        recipe = [self._scans, settings, digest(self._starts, self._stored_boxes, self._names)]
        name, scans = f"objects_{self.split}", map(Path, self._scans)
        folder = prepared(
            self.root, name, recipe, scans, lambda own: collect_objects(own, len(self), read), in_place=False
        )
        return read_database(folder, self.settings.columns)


def _split_of(name: str) -> str:
    if match := re.fullmatch(r"custom_infos_([^/\\]+)\.pkl", name):
        return match[1]
    raise ConfigError(f"INFO_PATH names {name}, but labels are read in place", fix="remove it, and set DATA_SPLIT")
