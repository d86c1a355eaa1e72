"""BatchNorm over the rows of all ranks. Unlike torch's, it also runs on a CPU, and takes one row or none."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from pcdet.runtime.ranks import Ranks

_PLAIN_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _AllReduce(torch.autograd.Function):
    """The sum over the ranks. So is its gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        Ranks().all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.apply(gradient)


class SyncBatchNorm(_BatchNorm):
    """Normalises `[N, C, ...]` by the statistics of all ranks' inputs together, as if they were one batch.

    In training, forward and backward each have one all-reduce, so every rank must run both.
    """

    @classmethod
    def replacing(cls, norm: _BatchNorm) -> "SyncBatchNorm":
        """A layer that shares the parameters, buffers and hooks of `norm`, and has its options and its mode."""
        replacement = cls(norm.num_features, device="meta")
        vars(replacement).update(vars(norm))
        return replacement

    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of axes will do."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = self._statistics_of_all_ranks(x)
        mean, variance = self._track(mean.to(x.dtype), variance.to(x.dtype), count.detach())

        scale = (variance + self.eps).rsqrt()
        if self.affine:
            scale = scale * self.weight
            shift = self.bias - mean * scale
        else:
            shift = -mean * scale
        return torch.addcmul(_along_channels(shift, x), x, _along_channels(scale, x)).to(input.dtype)

    def _statistics_of_all_ranks(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each channel's count, mean and biased variance `[C]`, in float64."""
        other_axes = [0, *range(2, x.ndim)]
        rows = x.numel() // self.num_features
        local_mean = x.sum(other_axes) / max(1, rows)
        spread = (x - _along_channels(local_mean, x)).square().sum(other_axes).double()

        # In float64, where the difference of squares below loses nothing.
        local_count = torch.full_like(spread, rows)
        local_total = rows * local_mean.double()
        local_squares = spread + rows * local_mean.double() ** 2
        count, total, squares = _AllReduce.apply(torch.stack([local_count, local_total, local_squares]))

        mean = total / count.clamp(min=1)
        variance = (squares / count.clamp(min=1) - mean**2).clamp(min=0)
        return count, mean, variance

    def _track(self, mean: Tensor, variance: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        """Update the running statistics, and return the mean and variance to normalise by.

        With fewer than two rows in all, the running statistics stand in for the batch's.
        """
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return mean, variance
        has_enough_rows = count > 1
        mean = mean.where(has_enough_rows, self.running_mean)
        variance = variance.where(has_enough_rows, self.running_var)
        with torch.no_grad():
            self.num_batches_tracked += 1
            momentum: Tensor | float | None = self.momentum
            if momentum is None:  # a cumulative average
                momentum = 1 / self.num_batches_tracked
            to_unbiased = (count / (count - 1)).where(has_enough_rows, 1).to(mean.dtype)
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(variance * to_unbiased, momentum)
        return mean, variance


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    """`[C]`, shaped to broadcast against `x: [N, C, ...]`."""
    trailing_axes = [1] * (x.ndim - 2)
    return values.view(-1, *trailing_axes)


def synchronise_batch_norm(model: nn.Module) -> None:
    """Replace each plain BatchNorm inside the model by a `SyncBatchNorm`. Subclasses of BatchNorm stay as they are.

    The parameters, their order and the checkpoint keys stay the same, so an optimiser may be made before or after.
    """
    replacements: dict[nn.Module, SyncBatchNorm] = {}  # a layer that is used in two places stays one layer
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if not isinstance(child, _BatchNorm) or type(child) not in _PLAIN_NORMS:
                continue
            if child not in replacements:
                replacements[child] = SyncBatchNorm.replacing(child)
            parent.register_module(name, replacements[child])


def has_sync_batch_norm(model: nn.Module) -> bool:
    """Whether the model has a synchronised BatchNorm, ours or torch's."""
    return any(isinstance(module, SyncBatchNorm | nn.SyncBatchNorm) for module in model.modules())
