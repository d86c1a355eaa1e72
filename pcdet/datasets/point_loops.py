"""Compiled loops that read a scan's points once. numpy would take a loop and a temporary for each operation."""

import numpy as np

from pcdet.jit import kernel
from pcdet.structures.geometry import Array

MatrixRows = tuple[tuple[float, ...], ...]


def transformed(points: Array, target_from_source: Array) -> Array:
    """A copy of `points: [N, 3 or more]` whose x, y and z a homogeneous matrix has mapped, in their own precision."""
    result = np.array(points, _float_type(points), order="C")
    _transform_in_place(result, _matrix_rows(target_from_source, result.dtype))
    return result


def in_image(points: Array, image_from_points: Array, width: float, height: float) -> Array:
    """A bool mask `[N]` of the points that a camera sees. The matrix `[3, 4]` gives pixels times depth, and depth."""
    points = np.require(points, _float_type(points), ["C", "W"])
    width, height = np.array([width, height], points.dtype)
    return _in_image(points, _matrix_rows(image_from_points, points.dtype), width, height)


def _float_type(points: Array) -> np.dtype:
    return np.promote_types(points.dtype, np.float32)


def _matrix_rows(matrix: Array, dtype: np.dtype) -> MatrixRows:
    """The first three rows, as tuples, which a compiled loop takes by value."""
    return tuple(tuple(row) for row in matrix[:3].astype(dtype))


@kernel
def _dot(row: tuple[float, ...], x: float, y: float, z: float) -> float:
    return row[0] * x + row[1] * y + row[2] * z + row[3]


@kernel
def _transform_in_place(points: Array, matrix: MatrixRows) -> None:
    for i in range(len(points)):
        x = points[i, 0]
        y = points[i, 1]
        z = points[i, 2]
        points[i, 0] = _dot(matrix[0], x, y, z)
        points[i, 1] = _dot(matrix[1], x, y, z)
        points[i, 2] = _dot(matrix[2], x, y, z)


@kernel
def _in_image(points: Array, matrix: MatrixRows, width: float, height: float) -> Array:
    inside = np.zeros(len(points), np.bool_)
    for i in range(len(points)):
        x = points[i, 0]
        y = points[i, 1]
        z = points[i, 2]
        u = _dot(matrix[0], x, y, z)
        v = _dot(matrix[1], x, y, z)
        depth = _dot(matrix[2], x, y, z)
        # The bounds are scaled in place of a division by the depth. No point behind the camera meets them.
        inside[i] = (u >= 0) & (u < width * depth) & (v >= 0) & (v < height * depth)
    return inside
