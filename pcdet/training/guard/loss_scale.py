"""Dynamic loss scaling for float16, whose small gradients would otherwise vanish."""

from typing import NamedTuple

_GROWTH_INTERVAL = 2000  # steps


class LossScale(NamedTuple):
    """The factor on the loss. It halves after an overflow, and doubles after a long stretch without one.

    It is immutable, so a discarded attempt leaves no trace. torch's `GradScaler` would also cost a further host read.

    Attributes:
        value: the factor, a power of two if the first one is.
        steady_steps: committed steps since it last changed.
        dynamic: whether it changes at all. Only float16 needs that.
    """

    value: float = 1.0
    steady_steps: int = 0
    dynamic: bool = False

    @property
    def can_shrink(self) -> bool:
        """Whether a non-finite gradient may be the scale's doing."""
        return self.dynamic and self.value > 1

    def after_overflow(self) -> "LossScale":
        """The scale for another attempt at the same batch."""
        return self._replace(value=self.value / 2, steady_steps=0)

    def after_step(self) -> "LossScale":
        """The scale for the step after one that has committed."""
        if self.dynamic and self.steady_steps + 1 == _GROWTH_INTERVAL:
            return self._replace(value=self.value * 2, steady_steps=0)
        return self._replace(steady_steps=self.steady_steps + 1)
