"""OpenPCDet's import path for `pcdet.compat.roiaware_pool3d_utils`."""

from pcdet.compat.roiaware_pool3d_utils import points_in_boxes_cpu, points_in_boxes_gpu

__all__ = ["points_in_boxes_cpu", "points_in_boxes_gpu"]
