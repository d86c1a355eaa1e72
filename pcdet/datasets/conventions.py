"""How the scans and labels in a user's files differ from what a model takes, and the conversions between the two."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from pcdet.config.settings import Settings
from pcdet.datasets.mounting import Mounting, check_rotation
from pcdet.io.scans import Cloud
from pcdet.structures.geometry import Array, wrap_angle

POINTS_FOR_ORIGIN = 100_000  # about so many of a scan's points are enough to find its middle
MIDDLE_QUANTILES = (0.01, 0.99)
GROUND_QUANTILE = 0.05


def _check_rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("give the lower end first")
    return bounds


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [value]
    return value


class ScanSettings(Settings):
    """`DATA_CONFIG.SCANS`: how to turn a scan file into the points that the model takes."""

    columns: int | None = Field(default=None, ge=3, le=1024)
    """The number of float32 values for each point in a `.bin` file. By default, the length of `src_feature_list`."""

    fields: dict[str, PositiveInt | str] = {}  # noqa: RUF012  (pydantic copies defaults)
    """For x, y, z or a feature, its name in the scan files or its column counted from 1, as in
    `{x: East, y: North, z: 3}`. By default the usual names are looked for."""

    intensity_range: Annotated[tuple[float, float], AfterValidator(_check_rising)] | None = None
    """The stored intensities that become 0 and 1; values beyond them are clipped. By default none is rescaled."""

    scale: PositiveFloat = 1
    """The metres in a unit of the scans' coordinates: 0.001 for millimetres. Predictions are in the scans' unit."""

    rotation: Annotated[tuple[float, float, float], AfterValidator(check_rotation)] = (0, 0, 0)
    """The sensor's roll, pitch and yaw in radians. Points and labels are turned by these about x, then y, then z, so
    that the ground is level. Predictions are turned back."""

    origin: tuple[float, float, float] | Literal["each_scan", "ground"] = (0, 0, 0)
    """The position, in metres, that is subtracted from points and labels after `SCALE` and `ROTATION`. `each_scan`
    takes the middle of each scan, at the height of its ground. `ground` takes only that height."""

    @property
    def mounting(self) -> Mounting:
        """`SCALE` and `ROTATION`."""
        return Mounting(self.scale, self.rotation)

    def origin_of(self, cloud: Cloud) -> Array:
        """Find the position to subtract from a scan.

        Args:
            cloud: The scan, in its file's coordinates.

        Returns:
            float64 `[3]`, in metres. For `each_scan` it is the middle of the points in x and y, at the height below
            which a twentieth of them lie, rounded to centimetres. For `ground`, x and y are 0.
        """
        if not isinstance(self.origin, str):
            return np.array(self.origin, float)
        stride = max(1, len(cloud) // POINTS_FOR_ORIGIN)
        xyz = cloud.xyz[::stride].astype(float)
        xyz = self.mounting.level_points(xyz[np.isfinite(xyz).all(1)])
        if len(xyz) == 0:
            return np.zeros(3)
        middle = np.quantile(xyz[:, :2], MIDDLE_QUANTILES, axis=0).mean(0)
        if self.origin == "ground":
            middle = np.zeros(2)
        ground_height = np.quantile(xyz[:, 2], GROUND_QUANTILE)
        return np.append(middle, ground_height).round(2)

    def points(self, cloud: Cloud, origin: Array, features: Sequence[str]) -> Array:
        """Convert a scan to the model's points.

        Args:
            cloud: The scan, in its file's coordinates.
            origin: float64 `[3]`, from `origin_of`.
            features: The names of the columns to make, beginning with x, y and z.

        Returns:
            float32 `[N, len(features)]`. A feature that the scan lacks, or has only as NaN, is 0.
        """
        points = np.zeros((len(cloud), len(features)), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            # In float64, or survey coordinates would lose their decimetres.
            points[:, :3] = self.mounting.level_points(cloud.xyz) - origin
            for column, values in enumerate(cloud.features(features[3:]), start=3):
                if values is None or np.isnan(values).all():
                    continue
                if self.intensity_range and features[column] == "intensity":
                    low, high = self.intensity_range
                    values = ((values.astype(float) - low) / (high - low)).clip(0, 1)
                points[:, column] = values
        return points


class LabelSettings(Settings):
    """`DATA_CONFIG.LABELS`: how the boxes and names in the label files differ from pcdet's.

    pcdet's box is x, y, z, dx, dy, dz and heading. The position is its centre, dx lies along the heading, and the
    heading is in radians, anticlockwise from the x axis.
    """

    format: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    """The [label format](../label-formats.md), or a list if the folder has several. `pcdet init` writes it. Without it,
    each file is read as what it looks like, with a warning if that is not clear."""

    folder: str | None = None
    """The name of the folder of labels, where several have files for the same scans."""

    scale: PositiveFloat = 1
    """The metres in a unit of the files' positions and sizes: 0.001 for millimetres."""

    degrees: bool = False
    """Whether the files give headings in degrees."""

    clockwise: bool = False
    """Whether the files' headings turn clockwise, as seen from above."""

    swap_length_width: bool = False
    """Whether the files give a box's width before its length."""

    z_at_bottom: bool = False
    """Whether the files' z is the height of a box's bottom, and not that of its centre."""

    facing_y: bool = False
    """Whether an object faces along its box's y axis, so that the files' cars are wider than long although they fit
    their points."""

    rename: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)
    """Maps names in the files to class names, as in `{van: car}`."""

    ignore: tuple[str, ...] = ()
    """Names that are background on purpose, so that `pcdet check` does not ask about them."""

    def decode(self, stored: Array) -> Array:
        """Convert boxes `[M, 7]` from the files' convention to pcdet's, in metres. The result is a new array."""
        boxes = stored[:, self._column_order]
        boxes[:, :6] *= self.scale
        if self.z_at_bottom:
            boxes[:, 2] += boxes[:, 5] / 2
        boxes[:, 6] *= self._radians_per_unit
        if self.facing_y:
            boxes[:, 6] = wrap_angle(boxes[:, 6] + math.pi / 2)
        return boxes

    def encode(self, boxes: Array) -> Array:
        """Convert boxes `[M, 7 or more]` from pcdet's convention to the files'. The result is a new `[M, 7]`."""
        stored = boxes[:, self._column_order]
        if self.z_at_bottom:
            stored[:, 2] -= stored[:, 5] / 2
        if self.facing_y:
            stored[:, 6] = wrap_angle(stored[:, 6] - math.pi / 2)
        stored[:, 6] /= self._radians_per_unit
        stored[:, :6] /= self.scale
        return stored

    @property
    def has_flags(self) -> bool:
        """Whether a flag changes what the files' numbers mean."""
        return self.degrees or self.clockwise or self.swap_length_width or self.z_at_bottom or self.facing_y

    @property
    def _column_order(self) -> list[int]:
        if self.swap_length_width != self.facing_y:
            return [0, 1, 2, 4, 3, 5, 6]
        return [0, 1, 2, 3, 4, 5, 6]

    @property
    def _radians_per_unit(self) -> float:
        factor = 1.0
        if self.degrees:
            factor = math.pi / 180
        if self.clockwise:
            factor = -factor
        return factor
