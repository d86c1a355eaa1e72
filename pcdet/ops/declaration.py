"""The declaration of an operator, and how a call finds the kernel that serves it."""

import importlib
import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from pcdet.console import log
from pcdet.errors import ConfigError
from pcdet.ops.backend import (
    BACKEND_NAMES,
    REFERENCE_BACKEND,
    fallback_order,
    is_interpreting,
    load_backend,
    requested_backend,
)
from pcdet.ops.probe import Arguments, Probe, Variant, arguments_to, describe_difference
from pcdet.ops.self_check import run_self_check
from pcdet.ops.tracing import define_torch_operator, stand_ins

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_operators: dict[str, "Operator[..., Any]"] = {}
_import_module = cache(importlib.import_module)


@dataclass(frozen=True)
class Implementation:
    """One backend's kernel for an operator. It takes and returns what the reference does.

    Attributes:
        source: The kernel, or the name of a module that has a function of the operator's name. A module is imported
            at the first call, so numba or Triton is loaded only where it runs.
        accepts: Takes a call's arguments, and says whether the kernel can serve it. If not, the next backend does.
            By default it serves every call, except that `cuda` never gets float64.
        self_check: Whether to compare the kernel with the reference before its first use. pcdet's numba kernels do
            without, because the tests run them for real, which they cannot do on every GPU and driver.
    """

    source: Callable[..., object] | str
    accepts: Callable[..., bool] | None = None
    self_check: bool = True


class Operator(Generic[Parameters, Result]):
    """A function on tensors, with a plain-torch reference and faster kernels that can stand in for it.

    Call it as you would the reference. The device of the first argument, or `use_backend`, picks the kernel. A kernel
    that fails its self-check is left out with one warning, and a backend without a kernel passes the call on; in the
    end the reference serves it. The declaration is all that `pcdet doctor`, the report on the GPU's machine code and
    the tests over all operators need.

    Kernels carry no gradient. For one, declare it as a second operator, and join the two in a
    `torch.autograd.Function`, as `pcdet/ops/pooling.py` does.

    Args:
        reference: The definition, in plain torch and for any device. It gives the operator its name and signature.
            Its first parameter is a tensor, none is keyword-only, and it returns a tensor or a tuple of tensors.
        implementations: The kernels, by backend: `cpu`, `cuda` or `spconv`.
        probe: Makes the input on which a kernel is compared with the reference.
        fake: Takes the arguments, and returns empty tensors of the results' shapes and types. With it, `torch.export`
            and `torch.compile` see one node, `torch.ops.pcdet.<name>`, and the reference needs type annotations.
            Without it, or under the `torch` backend, they trace the reference.

    Attributes:
        name: The reference's name.
        implementations: By backend, with the reference as that of `torch`.
        probe: As given.

    Raises:
        ConfigError: if the name is taken, a backend is unknown, or the reference's signature does not suit.
    """

    def __init__(
        self,
        reference: Callable[Parameters, Result],
        implementations: Mapping[str, Implementation],
        probe: Probe,
        fake: Callable[..., Result] | None = None,
    ) -> None:
        self.name = reference.__name__
        self.implementations = {**implementations, REFERENCE_BACKEND: Implementation(reference, self_check=False)}
        self.probe = probe
        self._signature = inspect.signature(reference)
        _check_declaration(self.name, self._signature, implementations)

        self._passed_checks: set[tuple[object, ...]] = set()
        self._failed_checks: set[tuple[str, torch.device]] = set()
        self._torch_operator: Callable[..., Result] | None = None
        if fake is not None:
            self._torch_operator = define_torch_operator(reference, self._run, fake)
        _operators[self.name] = self

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        """Runs the operator, with the reference's arguments and results."""
        arguments = self._as_positional(args, kwargs)
        if torch.compiler.is_compiling():  # also true while exporting
            return self._trace(*arguments)
        return self._run(*arguments)

    def __repr__(self) -> str:
        return f"Operator({self.name})"

    def kernel(self, backend: str) -> Callable[..., Result]:
        """Gives one backend's function itself, with no self-check and no fallback.

        Args:
            backend: A key of `implementations`.

        Returns:
            A function with the reference's signature.
        """
        source: Any = self.implementations[backend].source
        if isinstance(source, str):
            return getattr(_import_module(source), self.name)
        return source

    def backends_on(self, device: torch.device) -> list[str]:
        """Lists the backends that a call would try.

        Args:
            device: That of the first argument.

        Returns:
            Keys of `implementations`, best first. The last is `torch`.
        """
        return [backend for backend in fallback_order(device) if backend in self.implementations]

    def accepts(self, backend: str, arguments: Arguments) -> bool:
        """Says whether a kernel can take a call.

        Args:
            backend: A key of `implementations`.
            arguments: The call's, in order.

        Returns:
            False if the call has to go to the next backend.
        """
        if backend == "cuda" and not _triton_has_the_types(arguments):
            return False
        accepts = self.implementations[backend].accepts
        return accepts is None or accepts(*arguments)

    def compare(self, backend: str, arguments: Arguments, device: torch.device) -> str | None:
        """Compares a kernel with the reference, which runs on the CPU.

        Args:
            backend: A key of `implementations`.
            arguments: On the CPU, such as those of `probe.arguments()`.
            device: Where the kernel runs.

        Returns:
            How the results differ, or None if they agree up to rounding.
        """
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            expected = self.kernel(REFERENCE_BACKEND)(*arguments)
            results = self.kernel(backend)(*arguments_to(device, arguments))
        allow_tf32 = self.probe.is_matrix_product and device.type == "cuda" and "tf32" in _float32_precisions()
        return describe_difference(results, expected, allow_tf32)

    def self_check(self, backend: str, variant: Variant, device: torch.device) -> str | None:
        """Compares a kernel with the reference on the probe. An error in the kernel is reported, and not raised.

        Args:
            backend: A key of `implementations`.
            variant: What the kernel is compiled for, such as one of `probe.usual_variants`.
            device: Where the kernel runs.

        Returns:
            What is wrong with the kernel, or None.

        Raises:
            DeviceLost: if the device does not work, before the check or after it.
        """

        def compare() -> str | None:
            return self.compare(backend, self.probe.arguments(variant), device)

        return run_self_check(f"{backend}.{self.name}", compare, device)

    def _as_positional(self, args: Arguments, kwargs: Mapping[str, object]) -> Arguments:
        """Kernels and probes get every argument, in order."""
        if not kwargs and len(args) == len(self._signature.parameters):
            return args
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args

    def _trace(self, *arguments: Any) -> Result:
        """A tracer cannot look into a kernel, so it gets either one opaque node or the reference's plain torch."""
        if torch.compiler.is_exporting() and self.name in stand_ins.get():
            return stand_ins.get()[self.name](*arguments)
        if self._torch_operator is None or requested_backend() == REFERENCE_BACKEND:
            return self.kernel(REFERENCE_BACKEND)(*arguments)
        return self._torch_operator(*arguments)

    def _run(self, *arguments: Any) -> Result:
        return self.kernel(self._choose_backend(arguments))(*arguments)

    def _choose_backend(self, arguments: Arguments) -> str:
        """The first that loads, takes these arguments, and passes its self-check."""
        for backend, fallback in itertools.pairwise(self.backends_on(arguments[0].device)):
            is_usable = load_backend(backend) and self.accepts(backend, arguments)
            if is_usable and self._is_trusted(backend, arguments, fallback):
                return backend
        return REFERENCE_BACKEND

    def _is_trusted(self, backend: str, arguments: Arguments, fallback: str) -> bool:
        """Checks each variant once. One failure ends the trust in all of that kernel's variants on the device."""
        if not self.implementations[backend].self_check:
            return True
        device = arguments[0].device
        if (backend, device) in self._failed_checks:
            return False
        variant = self.probe.variant(*arguments)
        check = (backend, device, variant, _float32_precisions())
        if check in self._passed_checks:
            return True

        problem = self.self_check(backend, variant, device)
        if problem is None:
            self._passed_checks.add(check)
            return True
        self._failed_checks.add((backend, device))
        log.warning(
            f"The {backend} backend's {self.name} did not pass its self-check on {device}: {problem}. "
            f"That operator falls back to the {fallback} backend. `pcdet doctor` checks them all."
        )
        return False


def declared_operators() -> dict[str, Operator[..., Any]]:
    """Lists pcdet's operators, and those that imported modules have declared.

    Returns:
        The operators by name, in the order of their declaration.
    """
    return dict(_operators)


def _check_declaration(name: str, signature: inspect.Signature, implementations: Mapping[str, Implementation]) -> None:
    if name in _operators:
        raise ConfigError(f"an operator named {name} exists already", fix="give your reference another name")

    with_kernels = [backend for backend in BACKEND_NAMES if backend not in ("auto", REFERENCE_BACKEND)]
    for backend in implementations:
        if backend not in with_kernels:
            problem = f"the operator {name} has a kernel for {backend!r}, which would never run"
            raise ConfigError(problem, fix=f"use one of {', '.join(with_kernels)}")

    for parameter in signature.parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            problem = f"the operator {name} has the {parameter.kind.description} parameter {parameter.name}"
            raise ConfigError(problem, fix="give the reference ordinary parameters, which kernels get in order")


def _float32_precisions() -> tuple[str, str]:
    """torch's settings for convolutions, which pcdet's kernels follow, and for matrix products, which others use."""
    convolutions = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return convolutions, torch.backends.cuda.matmul.fp32_precision


def _triton_has_the_types(arguments: Arguments) -> bool:
    """No GPU kernel takes float64, and the interpreter's arithmetic in bfloat16 is wrong."""
    lacking = [torch.float64]
    if is_interpreting():
        lacking.append(torch.bfloat16)
    return all(getattr(argument, "dtype", None) not in lacking for argument in arguments)
