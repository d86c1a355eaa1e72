"""Finds steps that are finite, and yet orders of magnitude beyond the recent ones.

One point with an intensity of 4e9 leaves the loss normal, since BatchNorm divides by the batch's own variance. But
that variance enters the running statistics, and the model is useless in evaluation for thousands of steps.

A step is judged by its *levels*, a vector `[1 + L]`: the norm of its gradient, then the mean square of the input of
each of the L BatchNorms. It is a spike if any level is too many times the largest of the recent steps.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcdet.structures.geometry import Array
from pcdet.training.guard.spike_meter import LevelMeter

_WINDOW = 50  # steps that count as recent
_ENOUGH_STEPS = 3  # fewer say little about what is usual
_FIRST_STEPS = 10  # which had few or none before them, and so are judged again by those that follow
_LARGEST = 1e30  # levels stop here, so that their sums stay finite
_LEAST_MEAN_SQUARE = 0.01  # or a layer that wakes from silence would look like a spike


class Measurement(NamedTuple):
    """One rank's step, judged. All of it is on the device.

    Attributes:
        levels: `[1 + L]`.
        usual: `[1 + L]`, the levels that those are held against.
        is_calm: a bool scalar, false for a spike.
    """

    levels: Tensor
    usual: Tensor
    is_calm: Tensor


class _Tolerance(NamedTuple):
    """How many times its usual value a level may be."""

    gradient: float
    statistics: float


class SpikeWatch:
    """Keeps the levels of the recent committed steps. They are the same on every rank, and go into checkpoints.

    Args:
        meter: measures the BatchNorms' levels.
        factor: `SPIKE_FACTOR`. With None, no step is a spike.
        max_grad_norm: a gradient of this norm always counts as usual.
    """

    def __init__(self, meter: LevelMeter, factor: float | None, max_grad_norm: float | None) -> None:
        self._meter = meter
        self._factor = factor or math.inf
        # Gradients can be next to nothing for long stretches, as on frames without objects.
        self._least_usual = np.array([max_grad_norm or 1.0] + [_LEAST_MEAN_SQUARE] * len(meter.names))
        self._recent: deque[Array] = deque(maxlen=_WINDOW)
        self._recent_frames: deque[list[str]] = deque(maxlen=_WINDOW)  # this rank's, where known
        self._provisional: Array | None = None  # rough levels, which stand in until there are enough recent ones
        self._steps = 0
        self._latest_tolerance = _Tolerance(math.inf, math.inf)

    @property
    def size(self) -> int:
        """How many levels a step has."""
        return len(self._least_usual)

    def measure(self, gradient_norm: Tensor, micro_batches: int, skips_in_a_row: int) -> Measurement:
        """Judge the step whose forward and backward have just run. Nothing is read from the device."""
        seen, running = self._meter.measure(micro_batches)
        levels = torch.cat([gradient_norm[None].float(), seen])
        levels = levels.nan_to_num(nan=_LARGEST, posinf=_LARGEST).clamp(max=_LARGEST)

        usual = torch.empty_like(levels)
        usual.copy_(torch.from_numpy(self._largest_recent()).float(), non_blocking=True)
        usual[1:] = torch.maximum(usual[1:], running)

        tolerance = self._tolerance(skips_in_a_row)
        self._latest_tolerance = tolerance
        ratios = levels / usual
        is_spike = (ratios[0] > tolerance.gradient) | (ratios[1:] > tolerance.statistics).any()
        return Measurement(levels, usual, is_calm=~is_spike)

    def describe(self, levels: Sequence[float], usual: Sequence[float]) -> str:
        """What made the latest step a spike: the first layer that is out of bounds, or else the gradient."""
        ratios = np.array(levels) / np.array(usual)
        layers = np.flatnonzero(ratios[1:] > self._latest_tolerance.statistics)
        if len(layers) == 0:
            return f"the gradient's norm is {ratios[0]:.2g} times that of recent steps"
        name = self._meter.names[layers[0]]
        return f"the input of {name} has {ratios[1 + layers[0]]:.2g} times the mean square of recent steps"

    def accept(self, levels: Sequence[float], frames: list[str]) -> list[str] | None:
        """Add a committed step. If that shows one of the first steps to have been a spike, return its frames."""
        self._recent.append(np.array(levels))
        self._recent_frames.append(frames)
        self._steps += 1
        if len(self._recent) >= _ENOUGH_STEPS:
            self._provisional = None
        if self._steps > _FIRST_STEPS or len(self._recent) <= _ENOUGH_STEPS:
            return None
        return self._expose_early_spikes()

    def state_dict(self) -> dict[str, Any]:
        """The recent levels, as plain values."""
        provisional = None
        if self._provisional is not None:
            provisional = self._provisional.tolist()
        return {
            "steps": self._steps,
            "recent": [levels.tolist() for levels in self._recent],
            "provisional": provisional,
            "size": self.size,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Without a state, or with that of another model, the watch begins anew."""
        self._recent.clear()
        self._recent_frames.clear()
        self._provisional = None
        self._steps = 0
        if state.get("size") != self.size:
            return
        for levels in state["recent"]:
            self._recent.append(np.array(levels))
            self._recent_frames.append([])
        if state["provisional"] is not None:
            self._provisional = np.array(state["provisional"])
        self._steps = state["steps"]

    def _largest_recent(self) -> Array:
        candidates = [self._least_usual, *self._recent]
        if self._provisional is not None:
            candidates.append(self._provisional)
        return np.max(candidates, axis=0)

    def _tolerance(self, skips_in_a_row: int) -> _Tolerance:
        """Gradients vary far more from batch to batch than statistics do, and clipping makes them less harmful."""
        strict = self._factor
        lenient = self._factor**2
        if self._provisional is None and not self._recent:
            return _Tolerance(math.inf, math.inf)
        if self._provisional is None and len(self._recent) < _ENOUGH_STEPS:
            return _Tolerance(lenient**2, lenient**2)
        # The first updates move the statistics fast. And what several batches in a row show is no one frame's fault.
        if self._steps < _FIRST_STEPS or skips_in_a_row >= _ENOUGH_STEPS:
            return _Tolerance(lenient, lenient)
        return _Tolerance(gradient=lenient, statistics=strict)

    def _expose_early_spikes(self) -> list[str] | None:
        """Hold the first steps against the latest few. For a spike, reset what it wrecked, and return its frames."""
        latest = list(self._recent)[-_ENOUGH_STEPS:]
        # The running statistics may be wrecked, so those of a new layer stand in for them.
        usual = np.max([self._least_usual, *latest], axis=0).clip(min=1)
        bounds = self._factor**2 * usual
        bounds[0] *= self._factor**2  # gradients do fall steeply at the start
        is_beyond = np.array(self._recent) > bounds  # [steps, 1 + L]
        if not is_beyond.any():
            return None

        frames = []
        for step in np.flatnonzero(is_beyond.any(axis=1)):
            frames += self._recent_frames[step]
        wrecked_layers = np.flatnonzero(is_beyond[:, 1:].any(axis=0))
        self._meter.reset_statistics(wrecked_layers.tolist())
        # Levels that were measured on top of wrecked statistics are only upper bounds.
        self._provisional = usual
        self._recent.clear()
        self._recent_frames.clear()
        return frames
