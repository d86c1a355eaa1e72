"""Sparse tensors and layers under spconv's names: `import pcdet.sparse as spconv`.

A voxel grid of a scan is nearly empty, so a sparse tensor stores features only at its *active sites*, as the *rows* of
a matrix. A layer computes only there. In shapes, `axes` are z, y and x, or y and x alone, and are counted in cells.
"""

from pcdet.sparse.base import SparseModule
from pcdet.sparse.conv import (
    SparseConv2d,
    SparseConv3d,
    SparseConvolution,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SubMConv2d,
    SubMConv3d,
)
from pcdet.sparse.coordinates import SparseTensorError
from pcdet.sparse.modules import SparseSequential
from pcdet.sparse.pool import SparseMaxPool, SparseMaxPool2d, SparseMaxPool3d
from pcdet.sparse.tensor import SparseConvTensor
from pcdet.sparse.union import union

__all__ = [
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvolution",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SparseTensorError",
    "SubMConv2d",
    "SubMConv3d",
    "union",
]
