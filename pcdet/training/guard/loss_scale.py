"""Loss scaling for float16, whose small gradients would otherwise vanish."""

from typing import NamedTuple

_GROWTH_INTERVAL = 2000  # steps


class LossScale(NamedTuple):
    """Immutable, so a discarded attempt leaves no trace. torch's scaler would also cost a host read of its own."""

    value: float = 1.0
    steady_steps: int = 0
    dynamic: bool = False

    @property
    def can_shrink(self) -> bool:
        return self.dynamic and self.value > 1

    def after_overflow(self) -> "LossScale":
        return self._replace(value=self.value / 2, steady_steps=0)

    def after_step(self) -> "LossScale":
        if self.dynamic and self.steady_steps + 1 == _GROWTH_INTERVAL:
            return self._replace(value=self.value * 2, steady_steps=0)
        return self._replace(steady_steps=self.steady_steps + 1)
