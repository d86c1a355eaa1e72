"""Lets pcdet's commands read a data set that was written for OpenPCDet, as a subclass of `DatasetTemplate`.

Such a class has no way to give a raw frame: its `__getitem__` reads one and hands it to `prepare_data`. So that
method is replaced by one that raises, and the exception carries the frame out.
"""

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
    """The set of all keys."""

    def __contains__(self, key: object) -> bool:
        return True


class TemplateSettings(DataSettings):
    """`DATA_CONFIG` of a subclass of `DatasetTemplate`. No key is unknown, since the user's class may read any."""

    inert_keys = _AnyKey()

    dataset: str = ""
    """The name under which the class is in `pcdet.datasets.__all__`. A script that builds the class needs none."""

    data_path: str = "."
    """The folder that the class is given as `root_path`."""


class _CapturedSample(BaseException):
    """Carries a frame out of the user's `__getitem__`, past any `except Exception` there."""

    def __init__(self, sample: Mapping[str, Any]) -> None:
        super().__init__()
        self.sample = sample


def _capture(data_dict: Mapping[str, Any]) -> NoReturn:
    raise _CapturedSample(data_dict)


def as_scene(sample: Mapping[str, Any]) -> Scene:
    """Convert the dict that OpenPCDet's `prepare_data` takes: `points`, and optionally `gt_boxes` and `gt_names`."""
    names = np.asarray(sample.get("gt_names", ()), str)
    boxes = np.zeros((0, 7), np.float32)
    if len(names) > 0 or "gt_boxes" in sample:
        given_boxes = np.asarray(sample["gt_boxes"], np.float32)
        if given_boxes.ndim == 2:  # an empty list has no columns
            boxes = given_boxes
    points = np.array(sample["points"], np.float32)
    return Scene(str(sample.get("frame_id", "")), points, boxes, names)


class TemplateSource(Source):
    """A frame is what the user's `__getitem__` hands to `prepare_data`, and its id is its index.

    The user's class is built only when a frame is needed, because that class may build a source itself.
    """

    Settings = TemplateSettings
    curated = True  # it usually reads a published data set, with that one's config
    has_index = False

    def __init__(self, settings: DataSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        super().__init__(settings, root, training, class_names)
        self._last_read: tuple[int, Mapping[str, Any]] | None = None  # a frame's points and labels are one read

    @cached_property
    def frame_ids(self) -> list[str]:  # type: ignore[override]
        """The frames' indices, as text."""
        return [str(index) for index in range(len(self._dataset))]

    @cached_property
    def labelled(self) -> bool:  # type: ignore[override]
        """Whether the first frame has `gt_boxes`."""
        return "gt_boxes" in self._sample(0)

    def points(self, index: int, rng: Generator | None = None) -> Array:
        """Give the sample's `points`."""
        return as_scene(self._sample(index)).points

    def labels(self, index: int) -> tuple[Array, Array]:
        """Give the sample's `gt_boxes` and `gt_names`."""
        scene = as_scene(self._sample(index))
        return scene.boxes, scene.names

    def object_database(self, files: Sequence[str]) -> ObjectDatabase:
        """Open the databases in DB_INFO_PATH, which must exist, as in OpenPCDet."""
        paths = [self.root / name for name in files]
        if not paths or not all(path.is_file() for path in paths):
            problem = "gt_sampling on a data set class of your own needs OpenPCDet's database in DB_INFO_PATH"
            raise DataError(problem, path=self.root, fix="make it, or put gt_sampling in DISABLE_AUG_LIST")
        return read_openpcdet_databases(paths, self.root, self.settings.columns)

    def as_labels(self, boxes: Array) -> Array:
        """Sampled objects get no velocities."""
        return boxes[:, :7]

    def _check_arrays(self, scene: Scene) -> None:
        """`as_scene` has converted the types, and OpenPCDet allows other columns than the config names."""

    @cached_property
    def _dataset(self) -> Any:
        given_keys = self.settings.model_dump(by_alias=True, exclude_unset=True)
        dataset_class = SOURCES.classes[self.settings.dataset]
        dataset = dataset_class(
            dataset_cfg=EasyDict(plain(given_keys)),
            class_names=list(self.class_names),
            training=self.training,
            root_path=self.root,
            logger=log,
        )
        dataset.prepare_data = _capture
        return dataset

    def _sample(self, index: int) -> Mapping[str, Any]:
        if self._last_read is None or self._last_read[0] != index:
            self._last_read = (index, self._read_sample(index))
        return self._last_read[1]

    def _read_sample(self, index: int) -> Mapping[str, Any]:
        try:
            self._dataset[index]
        except _CapturedSample as captured:
            return captured.sample
        except OSError as error:
            raise DataError(f"frame {index} cannot be read: {error}", fix="restore the file") from error
        raise ConfigError(f"{self.settings.dataset}.__getitem__ must call self.prepare_data")


def source_class(name: object) -> type[Source]:
    """Look up DATA_CONFIG.DATASET. A class that was written for OpenPCDet gets the adapter.

    Raises:
        ConfigError: If no data set has this name.
    """
    registered = SOURCES.lookup(name, "DATA_CONFIG.DATASET")
    if issubclass(registered, Source):
        return registered
    return TemplateSource
