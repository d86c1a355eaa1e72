"""Finds steps that are finite, and yet orders of magnitude beyond the recent ones.

One point with an intensity of 4e9 leaves the loss normal, since BatchNorm divides by the batch's own variance. But
that variance enters the running statistics, and the model is useless in evaluation for thousands of steps.

A step is judged by its *levels*: the norm of its gradient, then the mean square of each BatchNorm's input.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pcdet.structures.geometry import Array
from pcdet.training.guard.snapshot import BufferSnapshot

_WINDOW = 50  # steps that count as recent
_ENOUGH_STEPS = 3  # fewer say little about what is usual
_FIRST_STEPS = 10  # which had few or none before them, and so are judged again by those that follow
_ROUNDING = 1e-6  # of a float32 update, relative, with room to spare
_LARGEST = 1e30  # levels stop here, so that their sums stay finite
_LEAST_MEAN_SQUARE = 0.01  # or a layer that wakes from silence would look like a spike


class LevelMeter:
    """Works out what each BatchNorm has seen in a step from the change in its running statistics, on the device."""

    def __init__(self, model: nn.Module, buffers: BufferSnapshot, device: torch.device) -> None:
        norms = {name: module for name, module in model.named_modules() if _has_statistics(module)}
        self.names = list(norms)
        self._buffers = buffers
        self._means = [buffers.index(norm, "running_mean") for norm in norms.values()]
        self._variances = [buffers.index(norm, "running_var") for norm in norms.values()]

        widths = torch.tensor([buffers.saved[index].numel() for index in self._means], dtype=torch.int64)
        momenta = torch.tensor([getattr(norm, "momentum", None) or 0.01 for norm in norms.values()])
        self._widths = widths.to(device)
        self._layer_of_channel = torch.arange(len(norms)).repeat_interleave(widths).to(device)
        self._retained = (1 - momenta).repeat_interleave(widths).to(device)

    def measure(self, micro_batches: int) -> tuple[Tensor, Tensor]:
        """Each layer's mean square `[L]`: in this step, and as its running statistics had it before."""
        if not self.names:
            return self._retained, self._retained  # both empty
        current = self._buffers.current()
        old_mean = _joined(self._buffers.saved, self._means)
        old_variance = _joined(self._buffers.saved, self._variances)
        momentum = 1 - self._retained ** max(1, micro_batches)
        mean = old_mean + (_joined(current, self._means) - old_mean) / momentum
        variance = old_variance + (_joined(current, self._variances) - old_variance) / momentum
        variance += _ROUNDING * old_variance / momentum  # so that it is never too low, however large the old one
        return self._by_layer(variance + mean.square()), self._by_layer(old_variance + old_mean.square())

    @torch.no_grad()
    def reset_statistics(self, layers: Iterable[int]) -> None:
        """To those of a new layer."""
        current = self._buffers.current()
        for layer in layers:
            current[self._means[layer]].zero_()
            current[self._variances[layer]].fill_(1)

    def _by_layer(self, channels: Tensor) -> Tensor:
        return channels.new_zeros(len(self.names)).index_add_(0, self._layer_of_channel, channels) / self._widths


class Measured(NamedTuple):
    """One rank's levels `[1 + L]`, and the usual ones that they are held against. Both are on the device."""

    levels: Tensor
    usual: Tensor
    is_calm: Tensor  # a bool scalar


class SpikeWatch:
    """Keeps the levels of the recent committed steps. They are the same on every rank, and go into checkpoints."""

    def __init__(self, meter: LevelMeter, factor: float | None, max_grad_norm: float | None) -> None:
        self._meter = meter
        self._factor = factor or math.inf
        # Gradients can be next to nothing for long stretches, as on frames without objects.
        self._least_usual = np.array([max_grad_norm or 1.0] + [_LEAST_MEAN_SQUARE] * len(meter.names))
        self._recent: deque[Array] = deque(maxlen=_WINDOW)
        self._frames: deque[list[str]] = deque(maxlen=_WINDOW)  # this rank's, where known
        self._provisional: Array | None = None  # rough levels, which stand in until there are enough recent ones
        self._steps = 0
        self._statistics_factor = math.inf  # of the latest step

    @property
    def size(self) -> int:
        """How many levels a step has."""
        return len(self._least_usual)

    def measure(self, gradient_norm: Tensor, micro_batches: int, skips_in_a_row: int) -> Measured:
        """Judge the step whose forward and backward have just run. Nothing is read from the device."""
        seen, running = self._meter.measure(micro_batches)
        levels = torch.cat([gradient_norm[None].float(), seen])
        levels = levels.nan_to_num(nan=_LARGEST, posinf=_LARGEST).clamp(max=_LARGEST)
        recent = np.max([self._least_usual, *self._recent], axis=0)
        if self._provisional is not None:
            recent = np.maximum(recent, self._provisional)
        usual = torch.empty_like(levels).copy_(torch.from_numpy(recent).float(), non_blocking=True)
        usual[1:] = torch.maximum(usual[1:], running)
        gradient_factor, self._statistics_factor = self._allowed_factors(skips_in_a_row)
        ratios = levels / usual
        is_spike = (ratios[0] > gradient_factor) | (ratios[1:] > self._statistics_factor).any()
        return Measured(levels, usual, ~is_spike)

    def describe(self, levels: Sequence[float], usual: Sequence[float]) -> str:
        """The first layer that is out of bounds, or else the gradient."""
        ratios = np.array(levels) / np.array(usual)
        layers = np.flatnonzero(ratios[1:] > self._statistics_factor)
        if len(layers) == 0:
            return f"the gradient's norm is {ratios[0]:.2g} times that of recent steps"
        name = self._meter.names[layers[0]]
        return f"the input of {name} has {ratios[1 + layers[0]]:.2g} times the mean square of recent steps"

    def accept(self, levels: Sequence[float], frames: list[str]) -> list[str] | None:
        """Add a committed step. If that shows one of the first steps to have been a spike, return its frames."""
        self._recent.append(np.array(levels))
        self._frames.append(frames)
        self._steps += 1
        if len(self._recent) >= _ENOUGH_STEPS:
            self._provisional = None
        if self._steps > _FIRST_STEPS or len(self._recent) <= _ENOUGH_STEPS:
            return None
        return self._expose_early_spikes()

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "recent": [levels.tolist() for levels in self._recent],
            "provisional": None if self._provisional is None else self._provisional.tolist(),
            "size": self.size,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Without a state, or with that of another model, the watch begins anew."""
        if state.get("size") != self.size:
            state = {"steps": 0, "recent": [], "provisional": None}
        self._recent = deque(map(np.array, state["recent"]), maxlen=_WINDOW)
        self._frames = deque(([] for _ in self._recent), maxlen=_WINDOW)
        self._provisional = None if state["provisional"] is None else np.array(state["provisional"])
        self._steps = state["steps"]

    def _allowed_factors(self, skips_in_a_row: int) -> tuple[float, float]:
        """For the gradient, and for the statistics.

        Gradients vary far more from batch to batch than statistics do, and clipping makes them less harmful.
        """
        strict = self._factor
        lenient = self._factor**2
        if self._provisional is None and not self._recent:
            return math.inf, math.inf
        if self._provisional is None and len(self._recent) < _ENOUGH_STEPS:
            return lenient**2, lenient**2
        # The first updates move the statistics fast. And what several batches in a row show is no one frame's fault.
        if self._steps < _FIRST_STEPS or skips_in_a_row >= _ENOUGH_STEPS:
            return lenient, lenient
        return lenient, strict

    def _expose_early_spikes(self) -> list[str] | None:
        # The running statistics may be wrecked, so those of a new layer stand in for them.
        usual = np.max([self._least_usual, *list(self._recent)[-_ENOUGH_STEPS:]], axis=0).clip(min=1)
        bounds = self._factor**2 * usual
        bounds[0] *= self._factor**2  # gradients do fall steeply at the start
        spikes = [row for row, levels in enumerate(self._recent) if (levels > bounds).any()]
        if not spikes:
            return None
        frames = [frame for row in spikes for frame in self._frames[row]]
        self._meter.reset_statistics(np.flatnonzero((np.max(self._recent, axis=0) > bounds)[1:]).tolist())
        # Levels that were measured on top of wrecked statistics are only upper bounds.
        self._provisional = usual
        self._recent.clear()
        self._frames.clear()
        return frames


def _has_statistics(module: nn.Module) -> bool:
    return all(module._buffers.get(name) is not None for name in ("running_mean", "running_var"))


def _joined(buffers: Sequence[Tensor], indices: Sequence[int]) -> Tensor:
    return torch.cat([buffers[index].flatten() for index in indices]).float()
