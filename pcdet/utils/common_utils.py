"""OpenPCDet's import path for `pcdet.compat.common_utils`."""

from pcdet.compat.common_utils import (
    check_numpy_to_torch,
    create_logger,
    get_voxel_centers,
    limit_period,
    mask_points_by_range,
    rotate_points_along_z,
    set_random_seed,
)

__all__ = [
    "check_numpy_to_torch",
    "create_logger",
    "get_voxel_centers",
    "limit_period",
    "mask_points_by_range",
    "rotate_points_along_z",
    "set_random_seed",
]
