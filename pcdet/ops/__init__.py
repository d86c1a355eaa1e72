"""Operators on points, boxes, voxels and sparse tensors.

Each is declared once, as an `Operator`: a plain-torch reference (in `reference/`), the kernels that can stand in for
it (numba in `cpu/`, Triton in `ops_cuda`), and a probe on which a kernel is compared with the reference. A topic has
the same file name in each of those folders as here. Neither numba nor Triton is imported until a kernel is needed.
"""

# Importing a module declares its operators. These have no public name, since layers are the way to use them.
from pcdet.ops import anchors, convolution, distinct, normalisation, pooling, regions, splatting, tables  # noqa: F401
from pcdet.ops.backend import requested_backend, use_backend
from pcdet.ops.boxes import boxes_iou_3d, boxes_iou_bev, nms_bev, points_in_boxes
from pcdet.ops.declaration import Implementation, Operator, declared_operators
from pcdet.ops.neighbours import ball_query, farthest_points, group_rows
from pcdet.ops.probe import Probe, ProbeInputs
from pcdet.ops.voxels import VoxelGrid, Voxels, voxelize

__all__ = [
    "Implementation",
    "Operator",
    "Probe",
    "ProbeInputs",
    "VoxelGrid",
    "Voxels",
    "ball_query",
    "boxes_iou_3d",
    "boxes_iou_bev",
    "declared_operators",
    "farthest_points",
    "group_rows",
    "nms_bev",
    "points_in_boxes",
    "requested_backend",
    "use_backend",
    "voxelize",
]
