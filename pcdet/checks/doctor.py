"""What is installed, and whether each operator works here."""

import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Any, NamedTuple

import torch

import pcdet
from pcdet.cpus import usable_cores
from pcdet.ops import reference
from pcdet.ops.backend import backend_for, backend_name, check_backend
from pcdet.ops.checked import Checked
from pcdet.ops.device_health import DeviceLost
from pcdet.ops.probes import PROBES, make_arguments, moved
from pcdet.ops.window import Window


class Verdict(NamedTuple):
    operator: str
    backend: str  # the one that will serve it
    result: str
    passed: bool


def describe_machine() -> Iterator[str]:
    yield f"pcdet {pcdet.__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield f"torch {torch.__version__}, for CUDA {torch.version.cuda or 'none'}"
    installed = {str(package.name).lower(): package.version for package in metadata.distributions()}
    for name in ("numpy", "numba", "triton", "spconv"):
        builds = [f"{found} {version}" for found, version in installed.items() if found.partition("-")[0] == name]
        yield ", ".join(builds) or f"{name} is not installed"
    yield f"cpu: {usable_cores()} cores, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    if torch.cuda.device_count() == 0:
        yield "torch sees no GPU"


def check_operators(device: torch.device) -> Iterator[Verdict]:
    check_backend(device)
    name, backend = backend_name(device), backend_for(torch.empty(0, device=device))
    for operator in PROBES:
        try:
            yield _check(operator, name, backend, device)
        except DeviceLost as error:
            yield Verdict(operator, "none", f"{error}. The other operators cannot be checked after that", False)
            return


def _check(operator: str, name: str, backend: Any, device: torch.device) -> Verdict:
    if not isinstance(backend, Checked):  # such a backend has no fallback, and in training no self-check
        backend = Checked(name, backend, name, reference)
    if backend.kernels is None:
        return Verdict(operator, backend.fallback_name, f"the {name} backend did not load", False)
    if not hasattr(backend.kernels, operator):
        return _check(operator, backend.fallback_name, backend.fallback, device)
    results = {}
    for variant in PROBES[operator].usual:
        if backend.accepts(operator, *moved(make_arguments(operator, variant), device)):
            results[_label(variant)] = backend.check(operator, variant, device)
    text = "; ".join(label + (problem or "ok") for label, problem in results.items())
    return Verdict(operator, backend.fallback_name if any(results.values()) else name, text, not any(results.values()))


def _label(variant: tuple[Any, ...]) -> str:
    first = variant[0] if variant else None
    if isinstance(first, torch.dtype):
        return f"{str(first).removeprefix('torch.')}: "
    return f"stride {first.stride[0]}: " if isinstance(first, Window) else ""
