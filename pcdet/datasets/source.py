"""What the rest of pcdet needs from a data set."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from pcdet.config.registry import Registry
from pcdet.datasets.cache.object_database import ObjectDatabase
from pcdet.datasets.scene import Scene
from pcdet.datasets.settings import DataSettings
from pcdet.structures.geometry import Array

SIMULATED_MARK = "SIMULATED.txt"


class Source(ABC):
    """The training or the test frames of a data set.

    It is copied to every loader worker, so it keeps its index in a few arrays.
    """

    Settings: ClassVar[type[DataSettings]] = DataSettings
    has_index: ClassVar[bool] = True  # otherwise `labels` costs as much as `points`

    frame_ids: list[str]
    labelled: bool

    def __init__(self, settings: DataSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        self.settings, self.root, self.class_names = settings, root, tuple(class_names)
        self.split = settings.data_split.train if training else settings.data_split.test

    def __len__(self) -> int:
        return len(self.frame_ids)

    @abstractmethod
    def points(self, index: int, rng: Generator | None = None) -> Array:
        """float32 `[N, C]`, as stored. Raises a `DataError` if the file is unreadable."""

    @abstractmethod
    def labels(self, index: int) -> tuple[Array, Array]:
        """float32 boxes `[M, 7 or 9]` in the LiDAR frame, and their names `[M]`."""

    def as_labels(self, boxes: Array) -> Array:
        """Boxes of the object database, in the form that `labels` gives."""
        return boxes[:, :7]

    def origin(self, index: int) -> Array:
        """float64 `[3]`: what was subtracted from the files' coordinates."""
        return np.zeros(3)

    def training_indices(self, rng: Generator) -> Array:
        """The frames of an epoch, before they are shuffled. Some may repeat."""
        return np.arange(len(self))

    def scene(self, index: int, points: Array) -> Scene:
        """The frame, given its finite points."""
        return Scene(self.frame_ids[index], points, *self.labels(index))

    @abstractmethod
    def scan_file(self, index: int) -> Path: ...

    @abstractmethod
    def check_scan(self, index: int) -> None:
        """Raise what `points` would, as far as that shows without reading the file."""

    @abstractmethod
    def object_database(self, files: Sequence[str]) -> ObjectDatabase:
        """The objects to paste: those that `files` (DB_INFO_PATH) name, or else those of these frames."""

    @property
    def frames_with_ground(self) -> int:
        return 0

    @property
    def simulated(self) -> bool:
        return (self.root / SIMULATED_MARK).is_file()


SOURCES: Registry[Source] = Registry("data set")
