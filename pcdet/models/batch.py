"""The batch that flows through a detector, under OpenPCDet's keys."""

from collections.abc import Mapping
from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from pcdet.models.nested import map_entries
from pcdet.ops.transfers import upload
from pcdet.sparse import SparseConvTensor
from pcdet.structures import Boxes


class Batch(TypedDict, total=False):
    """A plain dict that holds B frames, with P points and V voxels in all, in metres and radians in the LiDAR frame.

    Collation fills in the first group of keys, and each component of a detector adds its results. Any further key is
    allowed; `pcdet.structures.declare_field` says how it is collated and split.

    Attributes:
        batch_size: B.
        frame_id: Each frame's name.
        points: `[P, 1 + C]`: the frame, then x, y, z and the other features.
        voxels: `[V, points per voxel, C]`, padded with zeros.
        voxel_coords: `[V, 4]` int32: the frame, z, y, x.
        voxel_num_points: `[V]` int32: how many of a voxel's rows are points.
        gt_boxes: `[B, M, 8]`, or `[B, M, 10]` with velocities: a box, then its class counted from 1. It is padded with
            rows of zeros.
        camera_images: `[B, cameras, H, W, 3]` uint8, in RGB.
        camera_projections: `[B, cameras, 3, 4]`: each maps an augmented point to its pixel times its depth, and its
            depth. That of a camera which a frame lacks is all zeros.
        image_from_lidar: `[B, 3, 4]`: that of the first camera. It is there without images too.
        camera_calibrations: `[B, cameras, 3, 4]`: with lifted points, those matrices before any resize or augmentation.
        lifted_points: `[L, 1 + C]`: the frame, then x, y, z, a 2D detection's one-hot class and score, and a time lag.
        lifted_pixels: `[L, 6]`: the frame, the camera, u, v, the depth, and 1 for a real point or 0 for a virtual one.
        loss_normalisers: In a micro-batch, the counts over the whole batch that its losses are divided by.
        voxel_features: `[V, C]`, from a voxel encoder.
        pillar_features: `[pillars, C]`, from a pillar encoder.
        pillar_coords: `[pillars, 3]` int32: the frame, y, x.
        pyramid_features: A sparse tensor with the same stride along all three axes, for the voting head.
        encoded_spconv_tensor: The sparse backbone's output.
        encoded_spconv_tensor_stride: Voxels for each of its cells, along x and y.
        multi_scale_3d_features: The output of each stage of the sparse backbone.
        multi_scale_3d_strides: The stride of each of those.
        multi_scale_2d_features: `[B, C, y, x]` for each stage of a pillar backbone.
        spatial_features: `[B, C, y, x]`: the bird's-eye map.
        spatial_features_stride: Voxels for each of its cells, along x and y.
        image_features: `[B * cameras, C, h, w]` for each of the image backbone's levels, from fine to coarse.
        image_fpn: Likewise for the neck's levels.
        spatial_features_img: `[B, C, y, x]`: the bird's-eye map that is made of the images.
        lifted_features: `[L, C]` for each of the neck's levels: each lifted point with the features at its pixel.
        rois: `[B, R, 7]`: the boxes that the second stage refines, padded with zeros.
        roi_labels: `[B, R]`: their classes, counted from 1, and 0 for padding.
        keypoints: `[B, K, 3]`: the points that summarise each frame for a second stage.
        point_coords: `[N, 4]`: the frame, x, y and z of such points, where their number differs from frame to frame.
        point_features_before_fusion: `[N, C]`: all that was pooled at them. With `keypoints`, N is `B * K`.
        point_features: `[N, C]`: their features.
        spatial_features_2d: `[B, C, y, x]`: the 2D backbone's output.
        point_logits: `[N]`: whether each of those points lies on an object.
        point_class_logits: `[N, classes or 1]`, of which `point_logits` are the highest.
        point_part_logits: `[N, 3]`: where in its object's box a point lies, along each of the box's axes.
        point_box_codes: `[N, 8]`: that box, relative to the point.
        foreground_logits: `[sites, groups]` on SAFDNet's sparse map: whether a site lies on an object of each group.
    """

    batch_size: int
    frame_id: list[str]
    points: Tensor
    voxels: Tensor
    voxel_coords: Tensor
    voxel_num_points: Tensor
    gt_boxes: Tensor
    camera_images: Tensor
    camera_projections: Tensor
    image_from_lidar: Tensor
    camera_calibrations: Tensor
    lifted_points: Tensor
    lifted_pixels: Tensor
    loss_normalisers: dict[str, float]

    # Added by the components.
    voxel_features: Tensor
    pillar_features: Tensor
    pillar_coords: Tensor
    pyramid_features: SparseConvTensor
    encoded_spconv_tensor: SparseConvTensor
    encoded_spconv_tensor_stride: int
    multi_scale_3d_features: dict[str, SparseConvTensor]
    multi_scale_3d_strides: dict[str, int]
    multi_scale_2d_features: dict[str, Tensor]
    spatial_features: Tensor
    spatial_features_stride: int
    image_features: list[Tensor]
    image_fpn: list[Tensor]
    spatial_features_img: Tensor
    lifted_features: list[Tensor]
    rois: Tensor
    roi_labels: Tensor
    keypoints: Tensor
    point_coords: Tensor
    point_features_before_fusion: Tensor
    point_features: Tensor
    spatial_features_2d: Tensor
    point_logits: Tensor
    point_class_logits: Tensor
    point_part_logits: Tensor
    point_box_codes: Tensor
    foreground_logits: SparseConvTensor


def batch_to_device(batch: Batch, device: torch.device | str) -> Batch:
    """Move a batch's tensors, also those in its dicts, lists, tuples and `Boxes`.

    Args:
        batch: It is not changed.
        device: Where the tensors go.

    Returns:
        A new dict. Whatever is not a tensor, or is on the device already, is shared with `batch`.
    """

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return upload(value, device)
        if isinstance(value, Boxes):
            return value.map(move)
        if isinstance(value, Mapping | list | tuple):
            return map_entries(value, lambda _, entry: move(entry))
        return value

    return cast(Batch, {key: move(value) for key, value in batch.items()})
