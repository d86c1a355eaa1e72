"""A scan as its file has it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pcdet.errors import DataError
from pcdet.structures.geometry import Array

MAX_COLUMNS = 1024
LARGEST_IN_FLOAT32 = 8192  # metres; up to there, float32 keeps millimetres
NUMERIC_KINDS = "fiu"  # of numpy's types: floats, integers and unsigned integers

FieldNames = Mapping[str, str | int]  # for x, y, z or a feature: its name in the file, or its column counted from 1
FIELDS_FIX = (
    "say which they are, by name or by number, as in `--fields x=East y=North z=3` or DATA_CONFIG.SCANS.FIELDS; "
    "or export the scan with x, y and z"
)

# What sensors and tools call the strength of a return. The first of these that a file has is taken.
INTENSITY_NAMES = (
    "intensity",
    "intensities",
    "scalar_intensity",
    "reflectance",
    "reflectivity",
    "remission",
    "signal",
    "i",
)


@dataclass(frozen=True)
class Cloud:
    """A scan as its file has it. `len` counts the points.

    Attributes:
        xyz: `[N, 3]` float32 or float64, in the file's coordinates. A missing return may be NaN.
        fields: The other values, `[N]` each, under lower-case names.
        named: Whether the file names its fields. If not, the fourth column is called `intensity`, and the next ones
            `column_5` and so on.
        inferred_names: The titles of the columns that were taken for x, y and z, where a text file's header left
            something to work out, such as a unit. `pcdet init` writes them into the config.
    """

    xyz: Array
    fields: dict[str, Array]
    named: bool = True
    inferred_names: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_columns(cls, values: Array, path: Path | None = None) -> "Cloud":
        """Make a cloud from a table whose columns have no names.

        Args:
            values: `[N, 3 or more]` numbers: x, y and z, then any others.
            path: The file that they are from, for messages.

        Returns:
            A cloud whose fields are known by their position.

        Raises:
            DataError: If `values` is not such a table.
        """
        if values.ndim != 2 or not 3 <= values.shape[1] <= MAX_COLUMNS or values.dtype.kind not in NUMERIC_KINDS:
            problem = f"a scan needs a row of numbers for each point, not {values.dtype} of shape {list(values.shape)}"
            raise DataError(problem, path=path, fix="give x, y and z first, then any other values")

        fields = {}
        if values.shape[1] > 3:
            fields["intensity"] = values[:, 3]
        for column in range(4, values.shape[1]):
            fields[f"column_{column + 1}"] = values[:, column]
        return cls(_as_coordinates(values[:, :3]), fields, named=False)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Array], path: Path | None = None) -> "Cloud":
        """Make a cloud from named fields. One with a name like `reflectance` becomes `intensity`.

        Args:
            fields: `[N]` values each, with `x`, `y` and `z` among them. The letter case of the names does not matter.
            path: The file that they are from, for messages.

        Returns:
            A cloud whose fields are known by their name.

        Raises:
            DataError: If a coordinate is missing.
        """
        by_name = {name.lower(): values for name, values in fields.items()}
        for axis in "xyz":
            if axis not in by_name:
                problem = f"the scan has no field {axis}; it has {', '.join(by_name):.200}"
                raise DataError(problem, path=path, fix=FIELDS_FIX)
        with np.errstate(invalid="ignore"):  # widening a signalling NaN would warn
            xyz = np.stack([by_name[axis] for axis in "xyz"], axis=1)

        others = {name: values for name, values in by_name.items() if name not in ("x", "y", "z")}
        for name in INTENSITY_NAMES:
            if name in others:
                others["intensity"] = others.pop(name)
                break
        return cls(_as_coordinates(xyz), others)

    def __len__(self) -> int:
        return len(self.xyz)

    def features(self, names: Sequence[str]) -> list[Array | None]:
        """Pick the fields that a model takes: by name, or by position if the file has no names.

        Args:
            names: The features that follow x, y and z.

        Returns:
            For each name `[N]` values, or None if the scan lacks them.
        """
        if self.named:
            return [self.fields.get(name.lower()) for name in names]
        present = list(self.fields.values())[: len(names)]
        missing = [None] * (len(names) - len(present))
        return [*present, *missing]


def as_cloud(stored: Mapping[str, Array] | Array, path: Path | None, names: FieldNames) -> Cloud:
    """Make a cloud from a file's named fields or its bare table, with the fields that `names` picks.

    Raises:
        DataError: If a coordinate or one of those fields is missing.
    """
    if not isinstance(stored, Mapping):
        cloud = Cloud.from_columns(stored, path)
        if not names:
            return cloud
        table = stored
        titles = ["x", "y", "z", *cloud.fields]
        moves_past_the_third = any(isinstance(names.get(axis), int) and names[axis] not in (1, 2, 3) for axis in "xyz")
        if moves_past_the_third and len(titles) > 3:  # then the fourth is no longer known to be the intensity
            titles[3] = "column_4"
        stored = dict(zip(titles, table.T, strict=True))

    fields = {name.lower(): values for name, values in stored.items()}
    by_number = dict(enumerate(stored.values(), start=1))
    picked = {}
    for wanted, name in names.items():
        if isinstance(name, int):
            values = by_number.get(name)
        else:
            values = fields.get(name.lower())
        if values is None:
            problem = f"the scan has no field {name!r:.60}; it has {', '.join(fields):.200}"
            raise DataError(problem, path=path, fix=FIELDS_FIX)
        picked[wanted.lower()] = values
    return Cloud.from_fields(fields | picked, path)


def _as_coordinates(values: Array) -> Array:
    """A copy as float32 where that loses nothing, and else as float64."""
    if values.dtype.kind == "f" and values.dtype.itemsize <= 4:
        return np.array(values, np.float32)
    return np.array(values, np.float64)
