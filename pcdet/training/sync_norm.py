"""BatchNorm over the rows of all ranks. Unlike torch's, it also runs on a CPU, and takes one row or none."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from pcdet.runtime.ranks import Ranks


class _AddUp(torch.autograd.Function):
    """The sum over the ranks. So is its gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        Ranks().all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AddUp.apply(gradient)


class SyncBatchNorm(_BatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        x, axes = input.to(torch.promote_types(input.dtype, torch.float32)), [0, *range(2, input.ndim)]
        per_channel, rows = (-1, *[1] * (x.ndim - 2)), x.numel() // self.num_features
        own_mean = x.sum(axes) / max(1, rows)
        spread = (x - own_mean.view(per_channel)).square().sum(axes).double()
        # In float64, where the difference of squares below loses nothing.
        moments = [torch.full_like(spread, rows), rows * own_mean.double(), spread + rows * own_mean.double() ** 2]
        count, total, squares = _AddUp.apply(torch.stack(moments))
        mean = total / count.clamp(min=1)
        variance = (squares / count.clamp(min=1) - mean**2).clamp(min=0)
        mean, variance = self._tracked(mean.to(x.dtype), variance.to(x.dtype), count.detach())
        scale = (variance + self.eps).rsqrt() * (self.weight if self.affine else 1)
        shift = (self.bias if self.affine else 0) - mean * scale
        return torch.addcmul(shift.view(per_channel), x, scale.view(per_channel)).to(input.dtype)

    def _tracked(self, mean: Tensor, variance: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        """Update the running statistics. With fewer than two rows in all, they stand in for the batch's."""
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return mean, variance
        enough = count > 1
        mean, variance = mean.where(enough, self.running_mean), variance.where(enough, self.running_var)
        with torch.no_grad():
            self.num_batches_tracked += 1
            weight = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean, weight)
            self.running_var.lerp_(variance * (count / (count - 1)).where(enough, 1).to(mean.dtype), weight)
        return mean, variance


def synchronise_batch_norm(model: nn.Module) -> None:
    """In place, with the same parameters, hooks and checkpoint keys."""
    for module in model.modules():
        if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            module.__class__ = SyncBatchNorm
