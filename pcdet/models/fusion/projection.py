"""The geometry between a batch's points and its cameras.

It is written without matrix products, which autocast and TF32 would round by whole pixels.
"""

import torch
from torch import Tensor


def pixel_numbers(images: Tensor, u: Tensor, v: Tensor, size: tuple[int, int]) -> Tensor:
    """Number pixels through all of a batch's images.

    Args:
        images: Each position's image, which is its frame times the number of cameras, plus its camera.
        u: Its column, which need not be whole.
        v: Its row, likewise.
        size: The images' height and width.

    Returns:
        int64 (image * height + row) * width + column, or -1 for a position that is outside or NaN.
    """
    height, width = size
    is_inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
    return ((images.long() * height + v.long()) * width + u.long()).where(is_inside, -1)


def nearest_depths(points: Tensor, projections: Tensor, size: tuple[int, int]) -> Tensor:
    """Draw the points into each camera's depth image.

    Args:
        points: `[P, 1 + C]`, as in a batch.
        projections: `[B, cameras, 3, 4]`.
        size: The images' height and width.

    Returns:
        `[B * cameras, 1, height, width]`: the depth in metres of the nearest point in each pixel, or 0.
    """
    batch_size, cameras = projections.shape[:2]
    frames = points[:, 0].long()
    depths = points.new_zeros(1 + batch_size * cameras * size[0] * size[1])  # the first takes what is outside
    for camera in range(cameras):
        matrices = projections[:, camera].index_select(0, frames).to(points.dtype)
        projected = (matrices[..., :3] * points[:, None, 1:4]).sum(2) + matrices[..., 3]
        depth = projected[:, 2]
        pixels = pixel_numbers(frames * cameras + camera, projected[:, 0] / depth, projected[:, 1] / depth, size)
        depths.scatter_reduce_(0, pixels.where(depth > 0, -1) + 1, depth, "amin", include_self=False)
    return depths[1:].view(batch_size * cameras, 1, *size)


def inverted(projections: Tensor) -> Tensor:
    """`[..., 3, 4]` -> `[..., 3, 4]`, from (u * depth, v * depth, depth, 1) to x, y and z.

    It uses cofactors, since `torch.linalg.inv` waits for the device. A missing camera's zeros give NaN.
    """
    rows = projections[..., :3]
    cofactors = torch.linalg.cross(rows.roll(-1, dims=-2), rows.roll(-2, dims=-2))
    determinant = (rows * cofactors).sum(-1)[..., :1, None]
    linear = cofactors.mT / determinant
    shift = -(linear * projections[..., None, :, 3]).sum(-1, keepdim=True)
    return torch.cat([linear, shift], dim=-1)
