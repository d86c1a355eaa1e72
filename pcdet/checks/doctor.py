"""`pcdet doctor`: what is installed, and whether each operator works here."""

import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Any, NamedTuple

import torch

import pcdet
from pcdet.cpus import usable_cores
from pcdet.ops import Operator, declared_operators
from pcdet.ops.backend import check_backend, load_backend
from pcdet.ops.device_health import DeviceLost
from pcdet.ops.probe import Variant, arguments_to
from pcdet.ops.window import Window


class Verdict(NamedTuple):
    """The result of one operator's self-checks.

    Attributes:
        operator: Its name.
        backend: The one that will serve it.
        result: "ok" or the problem, for each variant.
        passed: Whether all is well.
    """

    operator: str
    backend: str
    result: str
    passed: bool


def describe_machine() -> Iterator[str]:
    """Lines with the versions and the devices that a bug report needs."""
    yield f"pcdet {pcdet.__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield f"torch {torch.__version__}, for CUDA {torch.version.cuda or 'none'}"
    yield from _describe_libraries()
    yield f"cpu: {usable_cores()} cores, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    if torch.cuda.device_count() == 0:
        yield "torch sees no GPU"


def _describe_libraries() -> Iterator[str]:
    """A library may be installed under a longer name, such as spconv-cu120, and in several builds at once."""
    installed = {str(package.name).lower(): package.version for package in metadata.distributions()}
    for library in ("numpy", "numba", "triton", "spconv"):
        builds = [f"{name} {version}" for name, version in installed.items() if name.partition("-")[0] == library]
        yield ", ".join(builds) or f"{library} is not installed"


def check_operators(device: torch.device) -> Iterator[Verdict]:
    """Compares each declared operator's kernel on `device` with its reference, for its usual variants."""
    check_backend(device)
    for operator in declared_operators().values():
        try:
            yield _check_operator(operator, device)
        except DeviceLost as error:
            yield Verdict(operator.name, "none", f"{error}. The other operators cannot be checked after that", False)
            return


def _check_operator(operator: Operator[..., Any], device: torch.device) -> Verdict:
    backend, *fallbacks = operator.backends_on(device)
    if not load_backend(backend):
        return Verdict(operator.name, fallbacks[0], f"the {backend} backend did not load", False)

    results = []
    passed = True
    for variant in operator.probe.usual_variants:
        arguments = arguments_to(device, operator.probe.arguments(variant))
        if not operator.accepts(backend, arguments):
            continue
        problem = operator.self_check(backend, variant, device)
        results.append(_label(variant) + (problem or "ok"))
        if problem:
            passed = False

    # A kernel that training does not check is used even if it is wrong.
    if not passed and operator.implementations[backend].self_check:
        backend = fallbacks[0]
    return Verdict(operator.name, backend, "; ".join(results), passed)


def _label(variant: Variant) -> str:
    """What tells an operator's usual variants apart, if anything."""
    match variant:
        case (torch.dtype() as dtype, *_):
            return f"{str(dtype).removeprefix('torch.')}: "
        case (Window() as window, *_):
            return f"stride {window.stride[0]}: "
        case _:
            return ""
