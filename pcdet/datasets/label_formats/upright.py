"""Tools turn a box about three axes, and pcdet's boxes turn about the vertical alone."""

import math
from collections.abc import Sequence

import numpy as np

from pcdet.structures.geometry import Array, wrap_angle

_NEARLY_VERTICAL = math.cos(math.radians(15))


def euler_box(centre: Sequence[float], size: Sequence[float], angles: Sequence[float], product: str) -> list[float]:
    """Make a box's seven numbers.

    Args:
        centre: Its x, y and z.
        size: Its extent along its own x, y and z axes.
        angles: Its turns about x, y and z, in radians.
        product: The order in which their matrices are multiplied: `ZYX` is Rz Ry Rx.
    """
    if angles[0] == angles[1] == 0:
        return [*centre, *size, wrap_angle(angles[2])]
    return upright_box(centre, size, euler_matrix(angles, product))


def euler_matrix(angles: Sequence[float], product: str) -> Array:
    """The rotation `[3, 3]` of angles about x, y and z, as `euler_box` takes them."""
    from scipy.spatial.transform import Rotation  # slow to import

    in_order = [angles["XYZ".index(axis)] for axis in product]
    return Rotation.from_euler(product, in_order).as_matrix()


def upright_box(centre: Sequence[float], size: Sequence[float], rotation: Array) -> list[float]:
    """Drop a box's tilt. Its heading is where its x axis points, seen from above.

    A box that was turned onto its side or its end keeps its shape: the side that is vertical becomes its height.

    Args:
        centre: Its x, y and z.
        size: Its extent along its own x, y and z axes.
        rotation: `[3, 3]`, whose columns are those axes.
    """
    axes = [0, 1, 2]  # that give the length, the width and the height
    steepest = int(np.abs(rotation[2]).argmax())
    if abs(rotation[2, steepest]) > _NEARLY_VERTICAL:
        axes.remove(steepest)
        axes.append(steepest)
    heading = math.atan2(rotation[1, axes[0]], rotation[0, axes[0]])
    return [*centre, *(size[axis] for axis in axes), heading]
