"""The town as a data set. No frame is stored: each is drawn when it is asked for."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pcdet.config.settings import LowerCaseSettings
from pcdet.datasets.conventions import ScanSettings
from pcdet.datasets.settings import DataSettings, FeatureSettings
from pcdet.datasets.source import Source, register_dataset
from pcdet.datasets.town.scan import TownScan, random_scan
from pcdet.structures.geometry import Array

_XYZ = ("x", "y", "z")


class FrameCountSettings(LowerCaseSettings):
    """`DATA_CONFIG.FRAMES`: the size of each split."""

    train: PositiveInt = 10_000
    """The frames to train on. With one epoch, none is seen twice."""
    test: PositiveInt = 200
    """The frames to validate on, which are other ones."""


class TownSettings(DataSettings):
    """`DATA_CONFIG` of `SimulatedTown`."""

    data_path: str = "."
    """Nothing is read from it."""
    point_feature_encoding: FeatureSettings = FeatureSettings(src_feature_list=_XYZ, used_feature_list=_XYZ)
    """The points have only x, y and z."""
    frames: FrameCountSettings = FrameCountSettings()
    """The size of each split."""
    field_of_view: float = Field(default=360, ge=10, le=360)
    """The degrees around +x that a scan covers. For the same cost, a batch of narrow scans has more sensors in it."""
    scene_seed: NonNegativeInt = 0
    """Decides the scenes."""
    scans: ScanSettings = ScanSettings(ORIGIN="ground")  # type: ignore[call-arg]
    """How to turn a scan file that is given for prediction into the points that the model takes."""

    @model_validator(mode="after")
    def _has_only_coordinates(self) -> "TownSettings":
        if self.point_feature_encoding.src_feature_list != _XYZ:
            raise ValueError("the simulated points have only x, y and z, so remove POINT_FEATURE_ENCODING")
        return self

    @property
    def scan_settings(self) -> ScanSettings:
        """The block `SCANS`."""
        return self.scans


@register_dataset("SimulatedTown")
class TownSource(Source):
    """Scans of random streets by random sensors. A frame depends on the seed, its split and its number alone."""

    Settings = TownSettings
    settings: TownSettings
    has_index = False

    def __init__(self, settings: TownSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        super().__init__(settings, root, training, class_names)
        count = settings.frames.train if training else settings.frames.test
        self.frame_ids = [f"{self.default_split}_{index:06}" for index in range(count)]
        self._latest: tuple[int, TownScan] | None = None

    def points(self, index: int, rng: Generator | None = None) -> Array:
        return self._scan(index).points.copy()

    def labels(self, index: int) -> tuple[Array, Array]:
        scan = self._scan(index)
        return scan.boxes.copy(), scan.names.copy()

    def _scan(self, index: int) -> TownScan:
        """The latest is kept, since its labels are asked for right after its points."""
        if self._latest is None or self._latest[0] != index:
            rng = np.random.default_rng([self.settings.scene_seed, self.training, index])
            self._latest = (index, random_scan(rng, math.radians(self.settings.field_of_view)))
        return self._latest[1]

    def location(self, index: int) -> str:
        return f"the simulated frame {self.frame_ids[index]}"

    def data_files(self) -> Iterable[Path]:
        """The simulator's own code, which is all that the frames come from."""
        return Path(__file__).parent.glob("*.py")

    @property
    def simulated(self) -> bool:
        return True
