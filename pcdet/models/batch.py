"""The batch that flows through a detector, under OpenPCDet's keys."""

from typing import TypedDict, cast

import torch
from torch import Tensor

from pcdet.sparse import SparseConvTensor


class Batch(TypedDict, total=False):
    """B frames with P points and V voxels in all. Metres and radians, in the LiDAR frame."""

    batch_size: int
    frame_id: list[str]
    points: Tensor  # [P, 1 + C]: frame, then x, y, z and the other features
    voxels: Tensor  # [V, points per voxel, C], padded with zeros
    voxel_coords: Tensor  # [V, 4] int32: frame, z, y, x
    voxel_num_points: Tensor  # [V] int32
    gt_boxes: Tensor  # [B, M, 8]: a box, then its class counted from 1; padded with rows of zeros
    image_from_lidar: Tensor  # [B, 3, 4]: from the augmented frame to pixels times depth, and depth
    loss_normalisers: dict[str, float]  # of the whole batch, if this is a part of one

    # Added by the components, in this order.
    voxel_features: Tensor  # [V, C]
    pillar_features: Tensor  # [pillars, C]
    pillar_coords: Tensor  # [pillars, 3] int32: frame, y, x
    encoded_spconv_tensor: SparseConvTensor
    encoded_spconv_tensor_stride: int
    multi_scale_3d_features: dict[str, SparseConvTensor]
    multi_scale_3d_strides: dict[str, int]
    multi_scale_2d_features: dict[str, Tensor]
    spatial_features: Tensor  # [B, C, y, x]
    spatial_features_stride: int
    keypoints: Tensor  # [B, K, 3]
    point_features_before_fusion: Tensor  # [B * K, C]
    point_features: Tensor  # [B * K, C]
    spatial_features_2d: Tensor  # [B, C, y, x]
    point_logits: Tensor  # [B * K]


def batch_to_device(batch: Batch, device: torch.device | str) -> Batch:
    """A copy of the batch with its tensors on `device`."""
    # Only a copy towards a GPU may be left running: the host would read an unfinished one.
    lazily = torch.device(device).type == "cuda"
    moved = {k: v.to(device, non_blocking=lazily) if isinstance(v, Tensor) else v for k, v in batch.items()}
    return cast(Batch, moved)
