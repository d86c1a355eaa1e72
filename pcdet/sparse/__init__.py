"""Sparse tensors and layers under spconv's names: `import pcdet.sparse as spconv`.

A voxel grid of a scan is nearly empty, so a sparse tensor stores features only at its *active sites*, as the *rows* of
a matrix. A layer computes only there. In shapes, `axes` are z, y and x, or the last one or two of those, in cells.
"""

from pcdet.sparse.alias import install_as_spconv
from pcdet.sparse.base import ConvAlgo, SparseModule
from pcdet.sparse.conv import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConvolution,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SubMConv1d,
    SubMConv2d,
    SubMConv3d,
)
from pcdet.sparse.coordinates import SparseTensorError
from pcdet.sparse.functional import sparse_add
from pcdet.sparse.modules import (
    Identity,
    RemoveGrid,
    SparseBatchNorm,
    SparseIdentity,
    SparseReLU,
    SparseSequential,
    ToDense,
    is_sparse_conv,
    is_spconv_module,
)
from pcdet.sparse.pool import (
    SparseAvgPool,
    SparseAvgPool1d,
    SparseAvgPool2d,
    SparseAvgPool3d,
    SparseGlobalAvgPool,
    SparseGlobalMaxPool,
    SparseMaxPool,
    SparseMaxPool1d,
    SparseMaxPool2d,
    SparseMaxPool3d,
)
from pcdet.sparse.tables import AddTable, AddTableMisaligned, ConcatTable, JoinTable
from pcdet.sparse.tensor import SparseConvTensor
from pcdet.sparse.union import union
from pcdet.sparse.utils import PointToVoxel

__all__ = [
    "AddTable",
    "AddTableMisaligned",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "PointToVoxel",
    "RemoveGrid",
    "SparseAvgPool",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseBatchNorm",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvolution",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseIdentity",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseTensorError",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "ToDense",
    "install_as_spconv",
    "is_sparse_conv",
    "is_spconv_module",
    "sparse_add",
    "union",
]
