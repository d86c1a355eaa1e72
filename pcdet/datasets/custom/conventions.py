"""How a data set's scans and labels differ from what a model takes."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Field

from pcdet.config.settings import Settings
from pcdet.io.scans import Cloud
from pcdet.structures.geometry import Array


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("give the lower end first")
    return bounds


class ScanSettings(Settings):
    """DATA_CONFIG.SCANS."""

    columns: int | None = Field(default=None, ge=3, le=1024)  # of a .bin file
    intensity_range: Annotated[tuple[float, float], AfterValidator(_rising)] | None = None  # becomes 0 to 1
    origin: tuple[float, float, float] | Literal["each_scan"] = (0, 0, 0)  # subtracted from points and labels

    def origin_of(self, cloud: Cloud) -> Array:
        """float64 `[3]`. For `each_scan`, the middle of its points, at the height of the lowest twentieth."""
        if self.origin != "each_scan":
            return np.array(self.origin, float)
        xyz = cloud.xyz[:: max(1, len(cloud) // 100_000)].astype(float)
        if not len(xyz := xyz[np.isfinite(xyz).all(1)]):
            return np.zeros(3)
        return np.append(np.quantile(xyz[:, :2], [0.01, 0.99], axis=0).mean(0), np.quantile(xyz[:, 2], 0.05)).round(2)

    def points(self, cloud: Cloud, origin: Array, features: Sequence[str]) -> Array:
        """float32 `[N, features]`. A feature that the scan lacks, or has only as NaN, is 0."""
        points = np.zeros((len(cloud), len(features)), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            points[:, :3] = cloud.xyz - origin  # in float64, or survey coordinates would lose their decimetres
            for column, values in enumerate(cloud.features(features[3:]), 3):
                if values is None or np.isnan(values).all():
                    continue
                if self.intensity_range and features[column] == "intensity":
                    low, high = self.intensity_range
                    values = ((values.astype(float) - low) / (high - low)).clip(0, 1)
                points[:, column] = values
        return points


class LabelSettings(Settings):
    """DATA_CONFIG.LABELS."""

    degrees: bool = False
    clockwise: bool = False
    swap_length_width: bool = False
    z_at_bottom: bool = False
    rename: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)
    ignore: tuple[str, ...] = ()  # names that are no class on purpose, so that the check does not ask

    def decode(self, stored: Array) -> Array:
        """Boxes `[M, 7]` as the files have them, to pcdet's convention."""
        boxes = stored[:, [0, 1, 2, 4, 3, 5, 6] if self.swap_length_width else range(7)]
        boxes[:, 2] += boxes[:, 5] / 2 * self.z_at_bottom
        boxes[:, 6] *= self._radians_per_unit
        return boxes

    def encode(self, boxes: Array) -> Array:
        """The inverse of `decode`."""
        stored = boxes[:, [0, 1, 2, 4, 3, 5, 6] if self.swap_length_width else range(7)]
        stored[:, 2] -= stored[:, 5] / 2 * self.z_at_bottom
        stored[:, 6] /= self._radians_per_unit
        return stored

    @property
    def _radians_per_unit(self) -> float:
        return (math.pi / 180 if self.degrees else 1) * (-1 if self.clockwise else 1)
