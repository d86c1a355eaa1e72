"""The `cpu` backend: numba kernels, compiled on first use and cached on disk.

No other backend has `distinct_rows`, `moments` or `NormRelu`. Those stand in for torch's own dense layers.
"""

from pcdet.ops.cpu.boxes import intersection_area, nms_sorted, points_in_boxes
from pcdet.ops.cpu.convolution import convolve, weight_gradient
from pcdet.ops.cpu.distinct import distinct_rows
from pcdet.ops.cpu.neighbours import ball_query, farthest_points, gather_rows, sum_rows, voxel_query
from pcdet.ops.cpu.normalisation import NormRelu, moments
from pcdet.ops.cpu.tables import neighbour_table, output_keys, transpose_table
from pcdet.ops.cpu.voxels import voxelize
from pcdet.ops.reference.pooling import max_pool, max_pool_gradient  # too rare a layer to tune

__all__ = [
    "NormRelu",
    "ball_query",
    "convolve",
    "distinct_rows",
    "farthest_points",
    "gather_rows",
    "intersection_area",
    "max_pool",
    "max_pool_gradient",
    "moments",
    "neighbour_table",
    "nms_sorted",
    "output_keys",
    "points_in_boxes",
    "sum_rows",
    "transpose_table",
    "voxel_query",
    "voxelize",
    "weight_gradient",
]
