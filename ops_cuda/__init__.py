"""pcdet's GPU kernels, in Triton. Each function has a plain-torch twin of its name in `pcdet.ops.reference`.

They take float32, float16 and bfloat16, use no atomics, and get all their memory from torch.
"""

from ops_cuda.boxes import intersection_area, nms_sorted, points_in_boxes
from ops_cuda.convolution import convolve, weight_gradient
from ops_cuda.neighbours import ball_query, farthest_points, gather_rows, sum_rows, voxel_query
from ops_cuda.pooling import max_pool, max_pool_gradient
from ops_cuda.tables import neighbour_table, output_keys, transpose_table
from ops_cuda.voxels import voxelize

__all__ = [
    "ball_query",
    "convolve",
    "farthest_points",
    "gather_rows",
    "intersection_area",
    "max_pool",
    "max_pool_gradient",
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
