"""Timing, the machine's limit, and the figures that come out."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Job = Callable[[], object]


class Runs(tuple[float, ...]):
    """One value for each round."""

    @property
    def median(self) -> float:
        return statistics.median(self)

    def __truediv__(self, other: "Runs") -> "Runs":
        """Round by round, so that a machine whose speed drifts does not blur the ratio."""
        return Runs(a / b for a, b in zip(self, other, strict=True))

    def scaled(self, factor: float) -> "Runs":
        return Runs(factor * value for value in self)

    def __str__(self) -> str:
        digits = 0 if self.median >= 100 else 1 if self.median >= 10 else 2
        spread = f" ({min(self):,.{digits}f}-{max(self):,.{digits}f})" * (len(self) > 1)
        return f"{self.median:,.{digits}f}{spread}"


class Figure(NamedTuple):
    title: str
    value: Runs
    unit: str
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.value.median <= (self.at_most or float("inf"))

    def __str__(self) -> str:
        bar = f"at least {self.at_least:g}" if self.at_least else f"at most {self.at_most:g}" if self.at_most else ""
        return f"| {self.title} | {self.value} {self.unit} | {bar}{': MISSED' * (not self.met)} | {self.detail} |"


def alternate(jobs: Mapping[str, Job], rounds: int) -> dict[str, Runs]:
    """Milliseconds. The jobs take turns, after a round that warms the caches."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: Runs(values[1:]) for name, values in times.items()}


def per_item(times: Mapping[str, Runs], items: int) -> str:
    return "; ".join(f"{name} {runs.scaled(1 / items)} ms" for name, runs in times.items())


def beside_the_limit(jobs: Mapping[str, Job], rounds: int) -> tuple[dict[str, Runs], Runs]:
    """The jobs' times, and the GFLOP/s of the faster of `torch.mm` and `conv2d` in the same rounds."""
    matrix, weight, image = torch.randn(1536, 1536), torch.randn(256, 256, 3, 3), torch.randn(1, 256, 80, 80)
    last = [own.contiguous(memory_format=torch.channels_last) for own in (image, weight)]
    dense: dict[str, tuple[Job, int]] = {
        "mm": (lambda: matrix @ matrix, 2 * len(matrix) ** 3),
        "conv2d": (lambda: functional.conv2d(image, weight), 2 * weight.numel() * 78 * 78),
        "conv2d, channels last": (lambda: functional.conv2d(last[0], last[1]), 2 * weight.numel() * 78 * 78),
    }
    times = alternate({name: job for name, (job, _) in dense.items()} | dict(jobs), rounds)
    rates = [Runs(operations / 1e6 / own for own in times.pop(name)) for name, (_, operations) in dense.items()]
    return times, max(rates, key=lambda runs: runs.median)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_equal(what: str, values: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = 0) -> None:
    """Relative to the norm of them all. The times of two programs that disagree cannot be compared."""
    if [own.shape for own in values] != [own.shape for own in expected]:
        raise SystemExit(f"{what} differ in shape")
    a, b = (torch.cat([own.detach().double().flatten() for own in side]) for side in (values, expected))
    if not (error := float((a - b).norm() / b.norm())) <= tolerance:
        raise SystemExit(f"{what} differ by {error:.1e} of their norm")
