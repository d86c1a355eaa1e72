"""Where the time of SECOND's sparse backbone goes, and the most that any float32 kernel could gain on spconv."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.spconv_peer import SpconvBackbone
from benchmarks.speed.backbones import FRAMES, run_backbone
from benchmarks.speed.inputs import Inputs
from benchmarks.speed.measure import Figure, Job, Runs, beside_the_limit
from pcdet.ops.cpu import convolution, normalisation, tables

# The kernels of each part. An operator looks its kernel up in the module at each call.
_PARTS = {
    "products": (convolution, ["convolve", "weight_gradient"]),
    "tables": (tables, ["output_keys", "neighbour_table", "transpose_table"]),
    "BatchNorm and ReLU": (normalisation, ["power_sums", "norm_relu", "norm_relu_sums", "norm_relu_gradient"]),
}


def backbone(inputs: Inputs) -> Iterator[Figure]:
    """Forward and backward on one frame, by part, beside its arithmetic at the machine's limit."""
    model: Any = inputs.second()
    batches = [model.vfe(inputs.batch(position)) for position in range(FRAMES)]
    ours = partial(run_backbone, model.backbone_3d, batches, True)
    theirs = partial(run_backbone, SpconvBackbone(model.backbone_3d), batches, True)
    operations = _count_products(ours)

    rounds: list[dict[str, float]] = []
    jobs: dict[str, Job] = {"pcdet": lambda: rounds.append(_time_parts(ours)), "spconv": theirs}
    times, limit = beside_the_limit(jobs, inputs.rounds)
    counted = rounds[1:]  # the first warms the caches
    yield Figure("SECOND's backbone, forward and backward", times["pcdet"].scaled(1 / FRAMES), "ms")
    for part in _PARTS:
        yield Figure(f"its {part}", Runs(spent[part] / FRAMES for spent in counted), "ms")
    rest = Runs(total - sum(spent.values()) for total, spent in zip(times["pcdet"], counted, strict=True))
    yield Figure("all else", rest.scaled(1 / FRAMES), "ms")

    floor = Runs(operations / 1e6 / rate for rate in limit)
    detail = f"{operations / FRAMES / 1e9:.1f} GFLOP at {limit} GFLOP/s"
    yield Figure("Its products at the limit", floor.scaled(1 / FRAMES), "ms", detail)
    detail = f"spconv {times['spconv'].scaled(1 / FRAMES)} ms; pcdet {times['spconv'] / times['pcdet']} x"
    yield Figure("Those products, and nothing else", times["spconv"] / floor, "x spconv", detail)


def _time_parts(job: Job) -> dict[str, float]:
    """Run a job, and give the milliseconds that it spends in each part's kernels."""
    spent: dict[str, float] = defaultdict(float)

    def timed(part: str, kernel: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = kernel(*arguments)
        spent[part] += 1000 * (time.perf_counter() - start)
        return result

    with ExitStack() as patches:
        for part, (module, names) in _PARTS.items():
            for name in names:
                patches.enter_context(mock.patch.object(module, name, partial(timed, part, getattr(module, name))))
        job()
    return spent


def _count_products(job: Job) -> int:
    """The floating-point operations for the pairs of voxels that exist."""
    with (
        mock.patch.object(convolution, "convolve", wraps=convolution.convolve) as forward,
        mock.patch.object(convolution, "weight_gradient", wraps=convolution.weight_gradient) as backward,
    ):
        job()
    calls = [call.args for call in (*forward.call_args_list, *backward.call_args_list)]
    return sum(2 * int((table >= 0).sum()) * first.shape[1] * second.shape[-1] for first, second, table in calls)
