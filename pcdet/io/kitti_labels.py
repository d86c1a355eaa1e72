"""KITTI's label and result files: one object on each line, in the rectified camera frame (x right, y down)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcdet.io.labels.boxes import check_box_count
from pcdet.io.rows import Row, read_rows
from pcdet.structures.geometry import Array

COLUMNS = (
    *("truncated", "occluded", "alpha", "left", "top", "right", "bottom"),
    *("height", "width", "length", "x", "y", "z", "rotation_y", "score"),
)
DONT_CARE = "DontCare"
_NAMES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc", DONT_CARE)
_SPELLING = {name.lower(): name for name in _NAMES}

# The limits of the easy, moderate and hard levels.
MIN_HEIGHT = np.array([40, 25, 25])  # pixels
MAX_OCCLUSION = np.array([0, 1, 2])
MAX_TRUNCATION = np.array([0.15, 0.3, 0.5])


@dataclass(frozen=True)
class KittiObjects:
    names: Array  # [N] str
    values: Array  # [N, 15] float64, in the order of COLUMNS. A label's score is -1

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
        """From the arrays that `fields` gives."""
        sizes = np.reshape(dimensions, (-1, 3))[:, [1, 2, 0]]
        columns = truncated, occluded, alpha, np.reshape(bbox, (-1, 4)), sizes, np.reshape(location, (-1, 3))
        return cls(np.asarray(name, str), np.column_stack([*columns, rotation_y, score]).astype(np.float64))

    @classmethod
    def concatenate(cls, frames: Sequence["KittiObjects"]) -> "KittiObjects":
        frames = [NO_OBJECTS, *frames]
        return cls(np.concatenate([f.names for f in frames]), np.concatenate([f.values for f in frames]))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: slice | Array) -> "KittiObjects":
        return KittiObjects(self.names[rows], self.values[rows])

    def fields(self) -> dict[str, Array]:
        """The arrays under the names that OpenPCDet's info and result files use."""
        return {"name": self.names} | {field: getattr(self, field) for field in FIELDS[1:]}

    @property
    def truncated(self) -> Array:
        return self.values[:, 0]

    @property
    def occluded(self) -> Array:
        return self.values[:, 1]

    @property
    def alpha(self) -> Array:
        """The observation angle in radians, or -10 if unknown."""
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
        return self.values[:, 13]

    @property
    def score(self) -> Array:
        return self.values[:, 14]


FIELDS = ("name", "truncated", "occluded", "alpha", "bbox", "dimensions", "location", "rotation_y", "score")
NO_OBJECTS = KittiObjects(np.zeros(0, str), np.zeros((0, len(COLUMNS))))


def kitti_spelling(name: str) -> str:
    """KITTI's own class names in its own letter case. Other names stay as they are."""
    return _SPELLING.get(name.lower(), name)


def read_objects(path: Path, scored: bool = False) -> KittiObjects:
    """Read labels, or with `scored` results, whose lines must end in a score."""
    return parse_objects(read_rows(path), scored)


def parse_objects(lines: Iterable[Row], scored: bool = False) -> KittiObjects:
    names, rows = [], []
    for number, row in enumerate(lines):
        check_box_count(number + 1, row.path)
        if number == 0 and len(row.fields) > 7 and not any(map(row.is_numeric, range(len(row.fields)))):
            continue  # a header
        words = next((column for column in range(1, len(row.fields)) if row.is_numeric(column)), 1)
        if words > 1 and len(row.fields) - words == 14 + scored:
            row = row._replace(fields=[" ".join(row.fields[:words]), *row.fields[words:]])  # a name with spaces
        if len(row.fields) != 16 and (scored or len(row.fields) != 15):
            expected = "a result has 16" if scored else "a label has 15"
            columns = " ".join(COLUMNS if scored else COLUMNS[:-1])
            raise row.error(f"the line has {len(row.fields)} fields, and {expected}", f"write: type {columns}")
        names.append(kitti_spelling(row.fields[0]))
        rows.append([*row.numbers(1, COLUMNS), -1.0][: len(COLUMNS)])
        # Results of image-only detectors have no 3D size.
        if not scored and names[-1] != DONT_CARE and min(rows[-1][7:10]) <= 0:
            raise row.error("the height, width and length must be positive", "correct them, or remove the line")
    return KittiObjects(np.array(names, str), np.array(rows)) if rows else NO_OBJECTS


def format_objects(objects: KittiObjects, scored: bool = False) -> str:
    lines = []
    for name, (truncated, occluded, *rest, score) in zip(objects.names, objects.values.tolist(), strict=True):
        numbers = " ".join(f"{value:.4f}" for value in rest)
        lines.append(f"{name} {truncated:.2f} {occluded:.0f} {numbers}" + (f" {score:.6f}\n" if scored else "\n"))
    return "".join(lines)
