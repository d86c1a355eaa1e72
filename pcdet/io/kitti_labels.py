"""KITTI's label and result files: one object on each line, in the rectified camera frame (x right, y down)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcdet.io.labels.boxes import check_box_count
from pcdet.io.rows import Row, read_rows
from pcdet.structures.geometry import Array

# The numbers of a line, which follow the class name. A label has no score.
COLUMNS = (
    "truncated",
    "occluded",
    "alpha",
    "left",
    "top",
    "right",
    "bottom",
    "height",
    "width",
    "length",
    "x",
    "y",
    "z",
    "rotation_y",
    "score",
)
# The arrays that OpenPCDet's info and result files make of them.
FIELDS = ("name", "truncated", "occluded", "alpha", "bbox", "dimensions", "location", "rotation_y", "score")
DONT_CARE = "DontCare"

# The limits of the easy, moderate and hard levels.
MIN_HEIGHT = np.array([40, 25, 25])  # pixels
MAX_OCCLUSION = np.array([0, 1, 2])
MAX_TRUNCATION = np.array([0.15, 0.3, 0.5])

_NAMES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc", DONT_CARE)
_SPELLING = {name.lower(): name for name in _NAMES}
_RESULT_FIELD_COUNT = 1 + len(COLUMNS)
_LABEL_FIELD_COUNT = _RESULT_FIELD_COUNT - 1
_FEWEST_HEADER_FIELDS = 8
_NO_SCORE = -1.0


@dataclass(frozen=True)
class KittiObjects:
    """The lines of a KITTI label or result file, in the rectified camera frame: x right, y down, z forward.

    `len` counts the objects, and a slice, a mask or an array of indices selects some.

    Attributes:
        names: `[N]` class names.
        values: `[N, 15]` float64, in the file's order: truncated, occluded, alpha, left, top, right, bottom, height,
            width, length, x, y, z, rotation_y, score. A label's score is -1.

    Raises:
        ValueError: If the two shapes do not go together.
    """

    names: Array
    values: Array

    def __post_init__(self) -> None:
        if self.values.shape != (len(self.names), len(COLUMNS)):
            raise ValueError(f"{len(self.names)} names do not go with values of shape {self.values.shape}")

    @classmethod
    def from_fields(
        cls,
        name: Array,
        truncated: Array,
        occluded: Array,
        alpha: Array,
        bbox: Array,
        dimensions: Array,
        location: Array,
        rotation_y: Array,
        score: Array,
    ) -> "KittiObjects":
        """Build objects from the arrays of OpenPCDet's info and result files. This is the inverse of `fields`.

        Args:
            name: `[N]` class names.
            truncated: `[N]` shares of each object that are outside the image.
            occluded: `[N]` levels from 0 to 3.
            alpha: `[N]` observation angles in radians.
            bbox: `[N, 4]` pixels: left, top, right, bottom.
            dimensions: `[N, 3]` metres: length, height, width.
            location: `[N, 3]` metres: the centre of the bottom face.
            rotation_y: `[N]` radians about the camera's y axis.
            score: `[N]` confidences, or -1 for labels.

        Returns:
            The objects.
        """
        height_width_length = np.reshape(dimensions, (-1, 3))[:, [1, 2, 0]]
        columns = [
            truncated,
            occluded,
            alpha,
            np.reshape(bbox, (-1, 4)),
            height_width_length,
            np.reshape(location, (-1, 3)),
            rotation_y,
            score,
        ]
        return cls(np.asarray(name, str), np.column_stack(columns).astype(np.float64))

    @classmethod
    def concatenate(cls, frames: Sequence["KittiObjects"]) -> "KittiObjects":
        """Join the objects of several frames.

        Args:
            frames: Any number of them, even none.

        Returns:
            All their objects, in order.
        """
        frames = [NO_OBJECTS, *frames]
        names = np.concatenate([frame.names for frame in frames])
        values = np.concatenate([frame.values for frame in frames])
        return cls(names, values)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: slice | Array) -> "KittiObjects":
        return KittiObjects(self.names[rows], self.values[rows])

    def fields(self) -> dict[str, Array]:
        """Split the objects into the arrays of OpenPCDet's info and result files.

        Returns:
            The arguments of `from_fields`, by name.
        """
        return {"name": self.names} | {field: getattr(self, field) for field in FIELDS[1:]}

    @property
    def truncated(self) -> Array:
        """`[N]` shares of each object that are outside the image, from 0 to 1."""
        return self.values[:, 0]

    @property
    def occluded(self) -> Array:
        """`[N]` levels: 0 is fully visible, 1 partly hidden, 2 largely hidden and 3 unknown."""
        return self.values[:, 1]

    @property
    def alpha(self) -> Array:
        """`[N]` observation angles in radians, or -10 where unknown."""
        return self.values[:, 2]

    @property
    def bbox(self) -> Array:
        """`[N, 4]` pixels: left, top, right, bottom."""
        return self.values[:, 3:7]

    @property
    def dimensions(self) -> Array:
        """`[N, 3]` metres: length, height, width."""
        return self.values[:, [9, 7, 8]]

    @property
    def location(self) -> Array:
        """`[N, 3]` metres: the centre of the bottom face."""
        return self.values[:, 10:13]

    @property
    def rotation_y(self) -> Array:
        """`[N]` radians about the camera's y axis. At 0 the object faces along x."""
        return self.values[:, 13]

    @property
    def score(self) -> Array:
        """`[N]` confidences of detections, or -1 for labels."""
        return self.values[:, 14]


NO_OBJECTS = KittiObjects(np.zeros(0, str), np.zeros((0, len(COLUMNS))))


def kitti_spelling(name: str) -> str:
    """Give one of KITTI's class names KITTI's letter case. Other names stay as they are."""
    return _SPELLING.get(name.lower(), name)


def read_objects(path: Path, scored: bool = False) -> KittiObjects:
    """Read one frame's label file or result file.

    Args:
        path: The file. It may have a header line, blank lines and comments, and tabs, commas or semicolons. Further
            fields at the end of a label's line, which converters add, are passed over.
        scored: Whether it holds results, whose lines must end in a score.

    Returns:
        Its objects, `DontCare` regions included.

    Raises:
        DataError: If the file cannot be read, or a line is malformed. The message names the line.
    """
    return parse_objects(read_rows(path), scored)


def parse_objects(lines: Iterable[Row], scored: bool = False) -> KittiObjects:
    """As `read_objects`, from the rows of a file."""
    names = []
    values = []
    for index, row in enumerate(lines):
        check_box_count(index + 1, row.path)
        if index == 0 and len(row.fields) >= _FEWEST_HEADER_FIELDS and not row.has_numbers():
            continue
        name, numbers = _parse_line(row, scored)
        names.append(name)
        values.append(numbers)

    if not names:
        return NO_OBJECTS
    return KittiObjects(np.array(names, str), np.array(values))


def _parse_line(row: Row, scored: bool) -> tuple[str, list[float]]:
    """The class name, and the numbers of `COLUMNS`."""
    row = _with_name_joined(row, scored)
    if not scored:
        row = _without_further_fields(row)
    _check_field_count(row, scored)
    name = kitti_spelling(row.fields[0])
    numbers = row.numbers(1, COLUMNS)
    if len(numbers) < len(COLUMNS):
        numbers.append(_NO_SCORE)

    # Results of image-only detectors have no 3D size.
    if not scored and name != DONT_CARE and min(numbers[7:10]) <= 0:
        raise row.error("the height, width and length must be positive", "correct them, or remove the line")
    return name, numbers


def _with_name_joined(row: Row, scored: bool) -> Row:
    """Make one field of a name that has spaces, if enough fields follow it."""
    name_words = 1
    for column in range(1, len(row.fields)):
        if row.is_numeric(column):
            name_words = column
            break

    expected_numbers = len(COLUMNS)
    if not scored:
        expected_numbers -= 1
    if name_words == 1 or len(row.fields) - name_words < expected_numbers:
        return row
    name = " ".join(row.fields[:name_words])
    return row._replace(fields=[name, *row.fields[name_words:]])


def _without_further_fields(row: Row) -> Row:
    """A single further number is kept as a score. As many fields as another label has are two lines run together."""
    further = len(row.fields) - _LABEL_FIELD_COUNT
    has_score = further == 1 and row.is_numeric(-1)
    if has_score or not 0 < further < _LABEL_FIELD_COUNT - 1:
        return row
    return row._replace(fields=row.fields[:_LABEL_FIELD_COUNT])


def _check_field_count(row: Row, scored: bool) -> None:
    """A result needs its score, and a label may have one."""
    count = len(row.fields)
    if count == _RESULT_FIELD_COUNT:
        return
    if scored:
        problem = f"the line has {count} fields, and a result has {_RESULT_FIELD_COUNT}"
        raise row.error(problem, f"write: type {' '.join(COLUMNS)}")
    if count != _LABEL_FIELD_COUNT:
        problem = f"the line has {count} fields, and a label has {_LABEL_FIELD_COUNT}"
        raise row.error(problem, f"write: type {' '.join(COLUMNS[:-1])}")


def format_objects(objects: KittiObjects, scored: bool = False) -> str:
    """Write the text of a label file, or with `scored` that of a result file."""
    lines = []
    for name, values in zip(objects.names, objects.values.tolist(), strict=True):
        truncated, occluded, *geometry, score = values
        fields = [name, f"{truncated:.2f}", f"{occluded:.0f}"]
        fields += [f"{value:.4f}" for value in geometry]
        if scored:
            fields.append(f"{score:.6f}")
        lines.append(" ".join(map(str, fields)) + "\n")
    return "".join(lines)
