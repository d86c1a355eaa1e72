"""A user's subclass of `DatasetTemplate` as a source of frames."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from easydict import EasyDict
from numpy.random import Generator

from pcdet.config.yaml_format import plain
from pcdet.console import log
from pcdet.datasets.cache.object_database import ObjectDatabase
from pcdet.datasets.cache.openpcdet_database import read_openpcdet_databases
from pcdet.datasets.scene import Scene
from pcdet.datasets.settings import DataSettings
from pcdet.datasets.source import SOURCES, Source
from pcdet.errors import ConfigError, DataError
from pcdet.structures.geometry import Array


class _AnyKey:
    def __contains__(self, key: object) -> bool:
        return True


class ForeignSettings(DataSettings):
    inert_keys = _AnyKey()  # the user's class reads them

    dataset: str = ""
    data_path: str = "."


class _Captured(BaseException):
    """Carries a frame out of the user's `__getitem__`."""


def _capture(data_dict: Mapping[str, Any]) -> NoReturn:
    raise _Captured(data_dict)


def as_scene(sample: Mapping[str, Any]) -> Scene:
    """From what OpenPCDet's `prepare_data` takes."""
    names = np.asarray(sample.get("gt_names", ()), str)
    boxes = np.asarray(sample["gt_boxes"] if len(names) else sample.get("gt_boxes", np.zeros((0, 7))), np.float32)
    boxes = boxes if boxes.ndim == 2 else np.zeros((0, 7), np.float32)
    return Scene(str(sample.get("frame_id", "")), np.array(sample["points"], np.float32), boxes, names)


class ForeignSource(Source):
    """A frame is what its `__getitem__` hands to `prepare_data`."""

    Settings = ForeignSettings
    has_index = False
    curated = True

    def __init__(self, settings: DataSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        super().__init__(settings, root, training, class_names)
        self._training, self._last = training, (-1, None)
        self._dataset: Any = None

    def _made(self) -> Any:
        if self._dataset is None:
            block = EasyDict(plain(self.settings.model_dump(by_alias=True, exclude_unset=True)))
            keywords = {"class_names": list(self.class_names), "training": self._training, "root_path": self.root}
            self._dataset = SOURCES.classes[self.settings.dataset](dataset_cfg=block, logger=log, **keywords)
            self._dataset.prepare_data = _capture
        return self._dataset

    @cached_property
    def frame_ids(self) -> list[str]:  # type: ignore[override]
        return [str(index) for index in range(len(self._made()))]

    @cached_property
    def labelled(self) -> bool:  # type: ignore[override]
        return "gt_boxes" in self._sample(0)

    def _sample(self, index: int) -> Any:
        if self._last[0] != index:
            try:
                self._made()[index]
            except _Captured as captured:
                self._last = index, captured.args[0]
            except OSError as error:
                raise DataError(f"frame {index} cannot be read: {error}", fix="restore the file") from error
            else:
                raise ConfigError(f"{self.settings.dataset}.__getitem__ must call self.prepare_data")
        return self._last[1]

    def points(self, index: int, rng: Generator | None = None) -> Array:
        return as_scene(self._sample(index)).points

    def labels(self, index: int) -> tuple[Array, Array]:
        scene = as_scene(self._sample(index))
        return scene.boxes, scene.names

    def as_labels(self, boxes: Array) -> Array:
        return boxes[:, :7]

    def _check_arrays(self, scene: Scene) -> None:
        """OpenPCDet lets points and boxes have more columns than the config names."""

    def check_scan(self, index: int) -> None:
        self._sample(index)

    def object_database(self, files: Sequence[str]) -> ObjectDatabase:
        if not files or not all((self.root / name).is_file() for name in files):
            problem = "gt_sampling on a data set class of your own needs OpenPCDet's database in DB_INFO_PATH"
            raise DataError(problem, path=self.root, fix="make it, or put gt_sampling in DISABLE_AUG_LIST")
        columns = self.settings.columns
        return read_openpcdet_databases([self.root / n for n in files], self.root, columns)


def source_class(name: object) -> type[Source]:
    kind = SOURCES.lookup(name, "DATA_CONFIG.DATASET")
    return kind if issubclass(kind, Source) else ForeignSource
