"""Passes over a scan's points. numpy would take one for each column and operation, with a temporary for each."""

import numpy as np

from pcdet.ops.cpu.jit import kernel
from pcdet.structures.geometry import Array


def moved(points: Array, target_from_source: Array) -> Array:
    """A copy of `points: [N, 3 or more]` with x, y and z transformed, in their own precision."""
    result = np.array(points, np.promote_types(points.dtype, np.float32), order="C")
    _move(result, _matrix(target_from_source, result))
    return result


def in_image(points: Array, image_from_points: Array, width: float, height: float) -> Array:
    """`[N]` bool. The matrix `[3, 4]` gives pixels times depth, and depth."""
    points = np.require(points, np.promote_types(points.dtype, np.float32), ["C", "W"])
    return _in_image(points, _matrix(image_from_points, points), *np.array([width, height], points.dtype))


def _matrix(matrix: Array, points: Array) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, matrix[:3].astype(points.dtype)))


@kernel
def _dot(row: tuple[float, ...], x: float, y: float, z: float) -> float:
    return row[0] * x + row[1] * y + row[2] * z + row[3]


@kernel
def _move(points: Array, matrix: tuple[tuple[float, ...], ...]) -> None:
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        points[i, 0], points[i, 1], points[i, 2] = (
            _dot(matrix[0], x, y, z),
            _dot(matrix[1], x, y, z),
            _dot(matrix[2], x, y, z),
        )


@kernel
def _in_image(points: Array, matrix: tuple[tuple[float, ...], ...], width: float, height: float) -> Array:
    inside = np.zeros(len(points), np.bool_)
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        u, v, depth = _dot(matrix[0], x, y, z), _dot(matrix[1], x, y, z), _dot(matrix[2], x, y, z)
        inside[i] = (u >= 0) & (u < width * depth) & (v >= 0) & (v < height * depth)
    return inside
