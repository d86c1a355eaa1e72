"""Joins sparse tensors whose active sites differ."""

from typing import Literal

import torch

from pcdet.sparse.coordinates import SparseTensorError
from pcdet.sparse.tensor import SparseConvTensor


def union(*tensors: SparseConvTensor, how: Literal["add", "concatenate"] = "add") -> SparseConvTensor:
    """One row for each site that is active in any of them, sorted. Where a tensor is inactive it counts as zeros.

    `add` sums their features, and `concatenate` puts their channels side by side. It reads the device once.
    """
    if how not in ("add", "concatenate"):
        raise ValueError(f"how must be 'add' or 'concatenate', not {how!r}")
    grids = {(x.batch_size, *x.spatial_shape) for x in tensors}
    if len(grids) != 1:
        raise SparseTensorError(f"a union needs tensors of one batch size and spatial shape, not {sorted(grids)}")
    unique = [x.coalesce("mean") for x in tensors]
    features, widths = [x.features for x in unique], [x.features.shape[1] for x in unique]
    if how == "concatenate":
        margins = [(sum(widths[:i]), sum(widths[i + 1 :])) for i in range(len(widths))]
        features = list(map(torch.nn.functional.pad, features, margins))
    elif len(set(widths)) > 1:
        raise SparseTensorError(f"only tensors with equally many channels can be added, not {widths}")
    indices, (batch_size, *shape) = torch.cat([x.indices for x in unique]), grids.pop()
    return SparseConvTensor(torch.cat(features), indices, shape, batch_size).coalesce()
