"""Moves features between a tensor's rows and its sites, which are sorted and unique."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class RowOrder:
    """The mapping between rows and sites, for a tensor whose rows are unsorted or share sites."""

    rows_by_site: Tensor
    """int64 `[rows]`: the rows' numbers, sorted by their site."""
    site_of_row: Tensor
    """int64 `[rows]`: each row's site."""
    rows_per_site: Tensor | None
    """int64 `[sites]`: how many rows each site has, or None if no two rows share one."""

    def to_sites(self, features: Tensor) -> Tensor:
        """`[rows, C]` -> `[sites, C]`: the mean of each site's rows."""
        sums = self.sums(features)
        if self.rows_per_site is None:
            return sums
        return (sums / self.rows_per_site[:, None]).to(features.dtype)

    def sums(self, features: Tensor) -> Tensor:
        """`[rows, C]` -> `[sites, C]`: the sum of each site's rows."""
        return _SumIntoSites.apply(features, self)

    def to_rows(self, features: Tensor) -> Tensor:
        """`[sites, ...]` -> `[rows, ...]`: each row gets its site's values."""
        return _CopyToRows.apply(features, self)


class _SumIntoSites(torch.autograd.Function):
    """Sums each site's rows in a fixed order. Its gradient is `_CopyToRows`."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, order: RowOrder) -> Tensor:
        ctx.order = order
        # ONNX lacks `segment_reduce`, and so do Apple's GPUs.
        has_segments = features.device.type in ("cpu", "cuda") and not torch.compiler.is_exporting()
        if order.rows_per_site is not None and not has_segments:
            sums = features.new_zeros(order.rows_per_site.shape[0], features.shape[1])
            return sums.scatter_add(0, order.site_of_row[:, None].expand_as(features), features)
        by_site = features.index_select(0, order.rows_by_site)
        if order.rows_per_site is None:
            return by_site
        return torch.segment_reduce(by_site, "sum", lengths=order.rows_per_site, unsafe=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _CopyToRows.apply(gradient, ctx.order), None


class _CopyToRows(torch.autograd.Function):
    """A gather whose gradient is `_SumIntoSites`. Autograd's would use atomics, whose order varies between runs."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, order: RowOrder) -> Tensor:
        ctx.order = order
        return features.index_select(0, order.site_of_row)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumIntoSites.apply(gradient, ctx.order), None
