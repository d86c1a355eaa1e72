"""`spconv`, for modules that were written against it."""

from torch import Tensor

from pcdet import sparse as spconv

__all__ = ["replace_feature", "spconv"]


def replace_feature(out: spconv.SparseConvTensor, new_features: Tensor) -> spconv.SparseConvTensor:
    return out.replace_feature(new_features)
