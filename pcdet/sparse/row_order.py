"""Moves features between a tensor's rows and its sites, which are sorted and unique."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class RowOrder:
    rows_by_site: Tensor  # [rows] int64: the rows, sorted by site
    site_of_row: Tensor  # [rows] int64
    rows_per_site: Tensor | None  # [sites] int64, or None if no two rows share a site

    def to_sites(self, features: Tensor) -> Tensor:
        """`[rows, C]` -> `[sites, C]`: the mean of each site's rows."""
        sums = self.sums(features)
        return sums if self.rows_per_site is None else (sums / self.rows_per_site[:, None]).to(features.dtype)

    def sums(self, features: Tensor) -> Tensor:
        return _Move.apply(features, self, True)

    def to_rows(self, features: Tensor) -> Tensor:
        """`[sites, C]` -> `[rows, C]`."""
        return _Move.apply(features, self, False)


class _Move(torch.autograd.Function):
    """Summing rows into sites and copying sites to rows are each other's gradient.

    Autograd's own gradient of a gather uses atomics, whose order varies between runs.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, order: RowOrder, to_sites: bool) -> Tensor:
        ctx.order, ctx.to_sites = order, to_sites
        moved = features.index_select(0, order.rows_by_site if to_sites else order.site_of_row)
        if not to_sites or order.rows_per_site is None:
            return moved
        return torch.segment_reduce(moved, "sum", lengths=order.rows_per_site, unsafe=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(gradient, ctx.order, not ctx.to_sites), None, None
