"""Tells a run that has diverged from one that meets bad batches, and knows which state last proved healthy.

Both show as skipped steps. But only a divergence comes with weights or a loss that have grown severalfold.
The watch keeps a few numbers and no weights: `rollback_points.py` keeps the checkpoints to go back to.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from pcdet.training.step_schedule import StepSchedule

# Factors by which the weights or the loss have grown since the healthy state.
_GROWN = 5  # the skips that follow are the weights' fault
_RUNAWAY = 100  # diverged, whether or not any step is skipped
_STEADY = 1.5  # the most that a state's weights may grow while it proves itself
_LEAST_LOSS = 1.0  # a smaller one counts as this: frames without objects give next to none
_SKIPS_TO_DECIDE = 3  # in a row; fewer may be bad frames
_SMOOTHED_STEPS = 5  # for the loss


class _State(NamedTuple):
    """The weights before a step, by the size of each parameter."""

    step: int
    weight_sizes: list[float]


class DivergenceWatch:
    """Give it every step that had frames. All ranks give it the same numbers, and so decide alike.

    It follows two states: the latest *healthy* one, and a later *candidate*. The candidate has proved healthy once a
    twentieth of the run, from 5 to 50 steps, has trained steadily after it.
    """

    def __init__(self, schedule: StepSchedule) -> None:
        self._schedule = schedule
        self._proof_steps = min(50, max(5, schedule.total_steps // 20))
        self.begin_anew()

    def begin_anew(self) -> None:
        """Take the weights at hand for healthy."""
        self._healthy: _State | None = None
        self._candidate: _State | None = None
        self._steps_since_candidate = 0
        self._healthy_loss = math.inf
        self._losses: deque[float] = deque(maxlen=self._proof_steps)
        self._grown_at: int | None = None
        self._weight_growth = 1.0
        self._loss_growth = 1.0
        self._skips_in_a_row = 0

    @property
    def healthy_step(self) -> int | None:
        """The state before this step is healthy. None until a step has trained."""
        if self._healthy is None:
            return None
        return self._healthy.step

    @property
    def has_grown(self) -> bool:
        """Whether the weights or the loss have grown so much that skips are to be blamed on them."""
        return self._grown_at is not None

    @property
    def has_diverged(self) -> bool:
        """Whether the run should go back to the healthy state."""
        if max(self._weight_growth, self._loss_growth) > _RUNAWAY:
            return True
        return self.has_grown and self._skips_in_a_row >= _SKIPS_TO_DECIDE

    def suspect_steps(self) -> range:
        """The steps that led to the growth, up to the one that showed it. Ask only if the run `has_grown`."""
        assert self._healthy is not None
        assert self._grown_at is not None
        first = max(self._healthy.step, self._grown_at - 2 * self._proof_steps)
        return range(first, self._grown_at + 1)

    def describe(self) -> str:
        """What has grown, by how much, and since when."""
        growth = {"weights": self._weight_growth, "loss": self._loss_growth}
        grown = [f"the {name} grew {factor:.3g}-fold" for name, factor in growth.items() if factor > _GROWN]
        return f"{' and '.join(grown)} since step {self.healthy_step}"

    def observe(self, step: int, weight_sizes: list[float], loss: float | None) -> None:
        """Add a step. `weight_sizes` are from before its update, and `loss` is None if it was skipped."""
        if self._healthy and len(self._healthy.weight_sizes) != len(weight_sizes):
            self.begin_anew()  # layers were frozen or thawed
        if loss is None:
            self._skips_in_a_row += 1
        else:
            self._skips_in_a_row = 0
            self._add_trained_step(_State(step, weight_sizes), abs(loss))
        if self._healthy is None:
            return

        self._weight_growth = _largest_growth(self._healthy.weight_sizes, weight_sizes)
        recent_loss = statistics.median_low(list(self._losses)[-_SMOOTHED_STEPS:])
        self._loss_growth = recent_loss / self._standard_loss
        if max(self._weight_growth, self._loss_growth) <= _GROWN:
            self._grown_at = None
        elif self._grown_at is None:
            self._grown_at = step

    def forget_losses(self) -> None:
        """The loss may have another scale from now on. The next state to prove healthy sets its standard."""
        self._healthy_loss = math.inf
        self._steps_since_candidate = 0

    def state_dict(self) -> dict[str, Any]:
        """Plain values. Steps are stored as places in an epoch, which outlast a change of batch size."""
        if self._healthy is None or self._candidate is None:
            return {}
        grown_at = None
        if self._grown_at is not None:
            grown_at = self._schedule.place(self._grown_at)
        return {
            "healthy": self._to_stored(self._healthy),
            "candidate": self._to_stored(self._candidate),
            "healthy_loss": self._healthy_loss,
            "losses": list(self._losses),
            "steps_since_candidate": self._steps_since_candidate,
            "grown_at": grown_at,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """With an empty state, the watch begins anew."""
        self.begin_anew()
        if not state:
            return
        self._healthy = self._from_stored(state["healthy"])
        self._candidate = self._from_stored(state["candidate"])
        self._steps_since_candidate = state["steps_since_candidate"]
        self._healthy_loss = state["healthy_loss"]
        self._losses.extend(state["losses"])
        if state["grown_at"] is not None:
            self._grown_at = self._schedule.step_at(*state["grown_at"])

    @property
    def _standard_loss(self) -> float:
        return max(self._healthy_loss, _LEAST_LOSS)

    def _add_trained_step(self, state: _State, loss: float) -> None:
        """Once the candidate's time is up, promote it if all stayed steady. Either way `state` is the next one."""
        self._losses.append(loss)
        if self._candidate is None:
            self._healthy = state
            self._candidate = state
            self._healthy_loss = loss
            return
        self._steps_since_candidate += 1
        if self._steps_since_candidate < self._proof_steps:
            return
        has_steady_weights = _largest_growth(self._candidate.weight_sizes, state.weight_sizes) <= _STEADY
        has_steady_loss = statistics.median(self._losses) <= _GROWN * self._standard_loss
        if has_steady_weights and has_steady_loss:
            self._healthy = self._candidate
            # It never rises, or a loss that creeps up would take the standard with it.
            self._healthy_loss = min(self._healthy_loss, statistics.fmean(self._losses))
        self._candidate = state
        self._steps_since_candidate = 0

    def _to_stored(self, state: _State) -> list[Any]:
        return [self._schedule.place(state.step), state.weight_sizes]

    def _from_stored(self, stored: Sequence[Any]) -> _State:
        place, weight_sizes = stored
        return _State(self._schedule.step_at(*place), weight_sizes)


def _largest_growth(before: Sequence[float], after: Sequence[float]) -> float:
    """The factor by which the parameter that grew the most has grown."""
    if not all(map(math.isfinite, after)):
        return math.inf
    return max(new / old for old, new in zip(before, after, strict=True))
