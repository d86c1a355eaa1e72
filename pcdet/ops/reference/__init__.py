"""The `torch` backend: short and plain, for any device. The other backends are tested against it."""

from pcdet.ops.reference.boxes import nms_sorted, points_in_boxes, shared_area
from pcdet.ops.reference.convolution import convolve, weight_gradient
from pcdet.ops.reference.neighbours import ball_query, farthest_points, gather_rows, sum_rows, voxel_query
from pcdet.ops.reference.pooling import max_pool, max_pool_gradient
from pcdet.ops.reference.tables import neighbour_table, reached_keys, transpose_table
from pcdet.ops.reference.voxels import voxelize

__all__ = [
    "ball_query",
    "convolve",
    "farthest_points",
    "gather_rows",
    "max_pool",
    "max_pool_gradient",
    "neighbour_table",
    "nms_sorted",
    "points_in_boxes",
    "reached_keys",
    "shared_area",
    "sum_rows",
    "transpose_table",
    "voxel_query",
    "voxelize",
    "weight_gradient",
]
