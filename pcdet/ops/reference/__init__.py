"""The `torch` backend: short and plain, for any device. The other backends are tested against it."""

from pcdet.ops.reference.boxes import intersection_area, nms_sorted, points_in_boxes
from pcdet.ops.reference.convolution import convolve, weight_gradient
from pcdet.ops.reference.neighbours import ball_query, farthest_points, gather_rows, sum_rows, voxel_query
from pcdet.ops.reference.pooling import max_pool, max_pool_gradient
from pcdet.ops.reference.tables import neighbour_table, output_keys, transpose_table
from pcdet.ops.reference.voxels import voxelize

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
