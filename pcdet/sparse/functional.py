"""spconv's functions on sparse tensors."""

from pcdet.sparse.tensor import SparseConvTensor
from pcdet.sparse.union import union


def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """Add sparse tensors whose active sites may differ.

    Args:
        *tensors: One or more, with the same channels, batch size and spatial shape.

    Returns:
        Their `union`. If one of them has all of its sites, it continues that one, so an inverse layer may follow.
    """
    total = union(*tensors)
    largest = max(tensors, key=lambda x: len(x._sites().keys))
    if len(largest._sites().keys) == len(total.features):
        total.indice_dict = dict(largest.indice_dict)
    return total


sparse_add_hash_based = sparse_add
