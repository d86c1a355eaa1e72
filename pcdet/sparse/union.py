"""Joins sparse tensors whose active sites differ."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from pcdet.sparse.coordinates import SparseTensorError
from pcdet.sparse.tensor import SparseConvTensor


def union(*tensors: SparseConvTensor, how: Literal["add", "concatenate"] = "add") -> SparseConvTensor:
    """Join sparse tensors over all the sites that are active in any of them. It waits for the GPU once.

    The result is that of joining their `dense()` forms: where a tensor is inactive, it counts as zeros.

    Args:
        *tensors: One or more, with the same batch size and spatial shape.
        how: `add` sums their features, and `concatenate` puts their channels side by side.

    Returns:
        A tensor with one row for each site, sorted by batch, (z,) y and x. Its features are `[sites, C]` for `add`,
        and `[sites, the sum of all C]` for `concatenate`.

    Raises:
        SparseTensorError: If the grids differ, or tensors with different numbers of channels are to be added.
    """
    if how not in ("add", "concatenate"):
        raise ValueError(f"how must be 'add' or 'concatenate', not {how!r}")
    grids = {(x.batch_size, *x.spatial_shape) for x in tensors}
    if len(grids) != 1:
        raise SparseTensorError(f"a union needs tensors of one batch size and spatial shape, not {sorted(grids)}")
    batch_size, *spatial_shape = grids.pop()

    # Rows of one tensor that share a site stand for their mean. Only those of different tensors are summed.
    coalesced = [x.coalesce("mean") for x in tensors]
    features = [x.features for x in coalesced]
    widths = [part.shape[1] for part in features]
    if how == "concatenate":
        features = _in_separate_channels(features, widths)
    elif len(set(widths)) > 1:
        raise SparseTensorError(f"only tensors with equally many channels can be added, not {widths}")

    indices = torch.cat([x.indices for x in coalesced])
    all_rows = SparseConvTensor(torch.cat(features), indices, spatial_shape, batch_size)
    return all_rows.coalesce("sum")


def _in_separate_channels(features: Sequence[Tensor], widths: Sequence[int]) -> list[Tensor]:
    """Pad each matrix with zeros in the others' channels, so that a sum of rows concatenates them."""
    padded = []
    for position, part in enumerate(features):
        before = sum(widths[:position])
        after = sum(widths[position + 1 :])
        padded.append(functional.pad(part, (before, after)))
    return padded
