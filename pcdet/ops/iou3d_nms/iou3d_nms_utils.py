"""OpenPCDet's import path for `pcdet.compat.iou3d_nms_utils`."""

from pcdet.compat.iou3d_nms_utils import (
    boxes_aligned_iou3d_gpu,
    boxes_bev_iou_cpu,
    boxes_iou3d_gpu,
    boxes_iou_bev,
    nms_gpu,
    nms_normal_gpu,
)

__all__ = [
    "boxes_aligned_iou3d_gpu",
    "boxes_bev_iou_cpu",
    "boxes_iou3d_gpu",
    "boxes_iou_bev",
    "nms_gpu",
    "nms_normal_gpu",
]
