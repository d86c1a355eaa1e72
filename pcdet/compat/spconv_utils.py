"""`spconv`, for modules that were written against it. The name stands for `pcdet.sparse`."""

from torch import Tensor

from pcdet import sparse as spconv

__all__ = ["replace_feature", "spconv"]


def replace_feature(out: spconv.SparseConvTensor, new_features: Tensor) -> spconv.SparseConvTensor:
    """Give a sparse tensor other features.

    Args:
        out: The sparse tensor, which is left as it is.
        new_features: `[N, C]`, with one row for each of its active sites.

    Returns:
        A sparse tensor with the same coordinates.
    """
    return out.replace_feature(new_features)
