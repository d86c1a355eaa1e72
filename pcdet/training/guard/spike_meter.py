"""Measures how large each BatchNorm's input was in a step, with no hook and no host read.

BatchNorm updates a running statistic as `new = old + momentum * (seen - old)`. The step's snapshot has `old`, so
`seen` can be solved for afterwards. The mean square of the input is then its variance plus its squared mean.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from pcdet.training.guard.snapshot import BufferSnapshot

_ROUNDING = 1e-6  # of a float32 update, relative, with room to spare
_DEFAULT_MOMENTUM = 0.01  # for a layer that names none


class LevelMeter:
    """Works on the channels of all L layers with running statistics at once, on the device.

    Attributes:
        names: of those layers, in the model.
    """

    def __init__(self, model: nn.Module, buffers: BufferSnapshot, device: torch.device) -> None:
        norms = {name: module for name, module in model.named_modules() if _has_statistics(module)}
        self.names = list(norms)
        self._buffers = buffers
        self._mean_indices = [buffers.index(norm, "running_mean") for norm in norms.values()]
        self._variance_indices = [buffers.index(norm, "running_var") for norm in norms.values()]

        widths = torch.tensor([buffers.saved[index].numel() for index in self._mean_indices], dtype=torch.int64)
        momenta = torch.tensor([getattr(norm, "momentum", None) or _DEFAULT_MOMENTUM for norm in norms.values()])
        self._widths = widths.to(device)
        self._layer_of_channel = torch.arange(len(norms)).repeat_interleave(widths).to(device)
        self._retained = (1 - momenta).repeat_interleave(widths).to(device)  # of the old value, by one update

    def measure(self, micro_batches: int) -> tuple[Tensor, Tensor]:
        """Each layer's mean square `[L]`: in this step, and as its running statistics had it before.

        Args:
            micro_batches: how often the layers have run since the snapshot.
        """
        if not self.names:
            return self._retained, self._retained  # both empty
        current = self._buffers.current()
        old_mean = _all_channels(self._buffers.saved, self._mean_indices)
        old_variance = _all_channels(self._buffers.saved, self._variance_indices)
        new_mean = _all_channels(current, self._mean_indices)
        new_variance = _all_channels(current, self._variance_indices)

        momentum = 1 - self._retained ** max(1, micro_batches)  # of all those updates together
        mean = old_mean + (new_mean - old_mean) / momentum
        variance = old_variance + (new_variance - old_variance) / momentum
        variance += _ROUNDING * old_variance / momentum  # so that it is never too low, however large the old one

        seen = self._mean_by_layer(variance + mean.square())
        running = self._mean_by_layer(old_variance + old_mean.square())
        return seen, running

    @torch.no_grad()
    def reset_statistics(self, layers: Iterable[int]) -> None:
        """Give these layers the running statistics of a new one."""
        current = self._buffers.current()
        for layer in layers:
            current[self._mean_indices[layer]].zero_()
            current[self._variance_indices[layer]].fill_(1)

    def _mean_by_layer(self, channels: Tensor) -> Tensor:
        sums = channels.new_zeros(len(self.names)).index_add_(0, self._layer_of_channel, channels)
        return sums / self._widths


def _has_statistics(module: nn.Module) -> bool:
    return all(module._buffers.get(name) is not None for name in ("running_mean", "running_var"))


def _all_channels(buffers: Sequence[Tensor], indices: Sequence[int]) -> Tensor:
    return torch.cat([buffers[index].flatten() for index in indices]).float()
