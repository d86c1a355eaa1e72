"""Most of these take arrays or tensors, and return the same kind."""

import logging
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcdet.structures.geometry import wrap_angle


def check_numpy_to_torch(x: Any) -> tuple[Any, bool]:
    """A float32 tensor for an array, and whether it was one."""
    return (torch.tensor(x, dtype=torch.float32), True) if isinstance(x, np.ndarray) else (x, False)


def create_logger(log_file: str | Path | None = None, rank: int = 0, log_level: int = logging.INFO) -> logging.Logger:
    """To the terminal, and to `log_file`. Calling it again does not repeat the lines."""
    logger = logging.getLogger(__name__)
    logger.setLevel(log_level if rank == 0 else logging.ERROR)
    logger.propagate = False
    for old in list(logger.handlers):
        logger.removeHandler(old)
        old.close()
    handlers: list[logging.Handler] = [logging.FileHandler(log_file, encoding="utf-8")] if log_file else []
    for handler in (logging.StreamHandler(), *handlers):
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s"))
        logger.addHandler(handler)
    return logger


def set_random_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.manual_seed(seed)


def limit_period(val: Any, offset: float = 0.5, period: float = math.pi) -> Any:
    return wrap_angle(val, offset, period)


def rotate_points_along_z(points: Any, angle: Any) -> Any:
    """`points: [B, N, 3 or more]`, counter-clockwise by `angle: [B]`."""
    (points, was_array), (angle, _) = check_numpy_to_torch(points), check_numpy_to_torch(angle)
    cos, sin, x, y = angle.cos()[:, None, None], angle.sin()[:, None, None], points[..., :1], points[..., 1:2]
    turned = torch.cat([x * cos - y * sin, x * sin + y * cos, points[..., 2:]], dim=-1)
    return turned.numpy() if was_array else turned


def mask_points_by_range(points: Any, limit_range: Sequence[float]) -> Any:
    """In x and y only, ends included."""
    x, y = points[:, 0], points[:, 1]
    return (x >= limit_range[0]) & (x <= limit_range[3]) & (y >= limit_range[1]) & (y <= limit_range[4])


def get_voxel_centers(
    voxel_coords: Tensor, downsample_times: int, voxel_size: Sequence[float], point_cloud_range: Sequence[float]
) -> Tensor:
    """`voxel_coords: [N, 3]` as z, y, x, to metres as x, y, z."""
    cells = voxel_coords.flip(1).float()
    size, low = (cells.new_tensor([float(value) for value in own[:3]]) for own in (voxel_size, point_cloud_range))
    return (cells + 0.5) * size * downsample_times + low
