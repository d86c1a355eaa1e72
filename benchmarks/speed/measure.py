"""Timing, the machine's limit, and the figures that come out."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Job = Callable[[], object]

TABLE_HEADER = "| What | Measured | Bar | Details |\n|---|---|---|---|"


class Runs(tuple[float, ...]):
    """One value for each round of a measurement. It prints as its median, and then its range."""

    @property
    def median(self) -> float:
        """The value that is held against a bar."""
        return statistics.median(self)

    def __truediv__(self, other: "Runs") -> "Runs":
        """Round by round, so that a machine whose speed drifts does not blur the ratio."""
        return Runs(a / b for a, b in zip(self, other, strict=True))

    def scaled(self, factor: float) -> "Runs":
        """Every value times `factor`, as for another unit."""
        return Runs(factor * value for value in self)

    def __str__(self) -> str:
        spec = f",.{_decimals_for(self.median)}f"
        if len(self) == 1:
            return f"{self.median:{spec}}"
        return f"{self.median:{spec}} ({min(self):{spec}}-{max(self):{spec}})"


def _decimals_for(value: float) -> int:
    """About three significant digits."""
    if value >= 100:
        return 0
    if value >= 10:
        return 1
    return 2


class Figure(NamedTuple):
    """One result. It prints as a row of the table under `TABLE_HEADER`.

    Attributes:
        title: What was measured.
        value: The result of each round.
        unit: Of the value, such as `ms` or `x spconv`.
        detail: What the value was worked out from.
        at_least: The bar for a median that should be high.
        at_most: The bar for a median that should be low.
    """

    title: str
    value: Runs
    unit: str
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        """Whether the median is on the right side of the bar, if there is one."""
        lowest = self.at_least or 0
        highest = self.at_most or math.inf
        return lowest <= self.value.median <= highest

    def __str__(self) -> str:
        bar = ""
        if self.at_least:
            bar = f"at least {self.at_least:g}"
        elif self.at_most:
            bar = f"at most {self.at_most:g}"
        if not self.met:
            bar += ": MISSED"
        return f"| {self.title} | {self.value} {self.unit} | {bar} | {self.detail} |"


def alternate(jobs: Mapping[str, Job], rounds: int) -> dict[str, Runs]:
    """Times jobs that take turns, so that all of them meet the same load on the machine.

    Args:
        jobs: By name.
        rounds: How many count. One more comes first, and warms the caches.

    Returns:
        Each job's milliseconds, by name.
    """
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: Runs(values[1:]) for name, values in times.items()}


def time_alone(job: Job, rounds: int) -> Runs:
    """The milliseconds of a job that has no peer, as `alternate` takes them."""
    return alternate({"job": job}, rounds)["job"]


def per_item(times: Mapping[str, Runs], items: int) -> str:
    """A figure's detail: each job's milliseconds for one of the `items` that it goes through in a round."""
    return "; ".join(f"{name} {runs.scaled(1 / items)} ms" for name, runs in times.items())


def gigaflops(operations: int, times: Runs) -> Runs:
    """The GFLOP/s of a job that does so many floating-point operations in these milliseconds."""
    return Runs(operations / 1e6 / milliseconds for milliseconds in times)


def beside_the_limit(jobs: Mapping[str, Job], rounds: int) -> tuple[dict[str, Runs], Runs]:
    """Times jobs in turn with large dense products, which show the most that this machine can do.

    Args:
        jobs: By name.
        rounds: How many count.

    Returns:
        Each job's milliseconds, and the limit: the GFLOP/s of the faster of `torch.mm` and `conv2d` in those rounds.
    """
    dense = _dense_products()
    dense_jobs = {name: product.job for name, product in dense.items()}
    times = alternate({**dense_jobs, **jobs}, rounds)
    rates = [gigaflops(product.operations, times[name]) for name, product in dense.items()]
    limit = max(rates, key=lambda rate: rate.median)
    return {name: times[name] for name in jobs}, limit


class _DenseProduct(NamedTuple):
    job: Job
    operations: int


def _dense_products() -> dict[str, _DenseProduct]:
    """Which of them is fastest depends on the processor."""
    matrix = torch.randn(1536, 1536)
    weight = torch.randn(256, 256, 3, 3)
    image = torch.randn(1, 256, 80, 80)
    weight_nhwc = weight.contiguous(memory_format=torch.channels_last)
    image_nhwc = image.contiguous(memory_format=torch.channels_last)
    conv_operations = 2 * weight.numel() * 78 * 78  # there is no padding
    return {
        "mm": _DenseProduct(lambda: matrix @ matrix, 2 * len(matrix) ** 3),
        "conv2d": _DenseProduct(lambda: functional.conv2d(image, weight), conv_operations),
        "conv2d, channels last": _DenseProduct(lambda: functional.conv2d(image_nhwc, weight_nhwc), conv_operations),
    }


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Gives torch this many threads for a block, or for each call of a function that it decorates."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_equal(what: str, values: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = 0) -> None:
    """Ends the benchmark if two programs disagree, because their times cannot be compared then.

    Args:
        what: The results' name for the message, in the plural.
        values: One program's results.
        expected: The other's, in the same order.
        tolerance: For the norm of all the differences, relative to the norm of all that is expected.
    """
    if [tensor.shape for tensor in values] != [tensor.shape for tensor in expected]:
        raise SystemExit(f"{what} differ in shape")
    reference = _as_one_vector(expected)
    error = float((_as_one_vector(values) - reference).norm() / reference.norm())
    if not error <= tolerance:  # a NaN fails too
        raise SystemExit(f"{what} differ by {error:.1e} of their norm")


def _as_one_vector(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])
