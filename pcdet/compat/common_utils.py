"""OpenPCDet's general helpers. Most take arrays or tensors, and return the same kind."""

import logging
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from pcdet.structures.geometry import Array, wrap_angle

ArrayOrTensor = TypeVar("ArrayOrTensor", Array, Tensor)


def check_numpy_to_torch(x: Array | Tensor) -> tuple[Tensor, bool]:
    """Make a tensor of an array.

    Args:
        x: An array, which is copied as float32. Anything else is returned as it is.

    Returns:
        The tensor, and whether `x` was an array.
    """
    if isinstance(x, np.ndarray):
        return torch.tensor(x, dtype=torch.float32), True
    return x, False


def create_logger(log_file: str | Path | None = None, rank: int = 0, log_level: int = logging.INFO) -> logging.Logger:
    """Set up a logger for a script. Calling it again replaces its outputs, so no line is repeated.

    Args:
        log_file: A file to append to, beside the terminal.
        rank: This process's rank. All but rank 0 log only errors.
        log_level: The lowest level that rank 0 logs.

    Returns:
        The logger.
    """
    logger = logging.getLogger(__name__)
    logger.propagate = False
    if rank == 0:
        logger.setLevel(log_level)
    else:
        logger.setLevel(logging.ERROR)

    for old_handler in list(logger.handlers):
        logger.removeHandler(old_handler)
        old_handler.close()

    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if log_file:
        handlers.append(logging.FileHandler(log_file, encoding="utf-8"))
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s"))
        logger.addHandler(handler)
    return logger


def set_random_seed(seed: int) -> None:
    """Seed the global generators of Python, numpy and torch.

    Args:
        seed: The seed of all three.
    """
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.manual_seed(seed)


def limit_period(val: ArrayOrTensor, offset: float = 0.5, period: float = math.pi) -> ArrayOrTensor:
    """Wrap angles into one period.

    Args:
        val: Angles of any shape, in radians.
        offset: The share of the period that lies below 0.
        period: The period.

    Returns:
        Angles from `-offset * period` up to `(1 - offset) * period`.
    """
    return wrap_angle(val, offset, period)


def rotate_points_along_z(points: ArrayOrTensor, angle: Array | Tensor) -> ArrayOrTensor:
    """Turn groups of points about the z axis.

    Args:
        points: `[B, N, 3 or more]`. The columns after y stay as they are.
        angle: `[B]` radians, counter-clockwise.

    Returns:
        The turned points. An array gives float32.
    """
    values, _ = check_numpy_to_torch(points)
    angles, _ = check_numpy_to_torch(angle)
    cos = angles.cos()[:, None, None]
    sin = angles.sin()[:, None, None]
    x = values[..., :1]
    y = values[..., 1:2]
    turned = torch.cat([x * cos - y * sin, x * sin + y * cos, values[..., 2:]], dim=-1)
    if isinstance(points, np.ndarray):
        return turned.numpy()
    return turned


def mask_points_by_range(points: ArrayOrTensor, limit_range: Sequence[float]) -> ArrayOrTensor:
    """Mark the points that are within a range in x and y, ends included. Their height does not count.

    Args:
        points: `[N, 2 or more]`.
        limit_range: The lowest x, y and z, and then the highest.

    Returns:
        `[N]` bool.
    """
    x = points[:, 0]
    y = points[:, 1]
    within_x = (x >= limit_range[0]) & (x <= limit_range[3])
    within_y = (y >= limit_range[1]) & (y <= limit_range[4])
    return within_x & within_y


def get_voxel_centers(
    voxel_coords: Tensor, downsample_times: int, voxel_size: Sequence[float], point_cloud_range: Sequence[float]
) -> Tensor:
    """Find the centres of voxels.

    Args:
        voxel_coords: `[N, 3]` cells, as z, y, x.
        downsample_times: The stride of their grid.
        voxel_size: The metres of a voxel at stride 1, along x, y and z.
        point_cloud_range: The grid's lowest x, y and z, and then its highest.

    Returns:
        `[N, 3]` metres, as x, y, z.
    """
    cells = voxel_coords.flip(1).float()
    size = cells.new_tensor([float(value) for value in voxel_size[:3]])
    origin = cells.new_tensor([float(value) for value in point_cloud_range[:3]])
    return (cells + 0.5) * size * downsample_times + origin
