"""A backend that has to earn trust: each kernel is compared with its plain-torch twin before its first use."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pcdet.console import log
from pcdet.ops.probes import PROBES, compare_with_twin, make_arguments


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on")


def _has_a_kernel(_: str, *arguments: Any) -> bool:
    """There is none for float64, and the interpreter's arithmetic in bfloat16 is wrong."""
    lacking = (torch.float64, torch.bfloat16) if interpreting() else (torch.float64,)
    return all(getattr(argument, "dtype", None) not in lacking for argument in arguments)


class Checked:
    """Serves the operators that `kernels` has and `accepts`. The rest, and any that fails, go to `fallback`.

    A kernel is compiled anew for each type, channel count and window, so each of those is checked on each device.
    """

    def __init__(
        self, name: str, kernels: Any, fallback_name: str, fallback: Any, accepts: Callable[..., bool] = _has_a_kernel
    ) -> None:
        self.name = name
        self.kernels = kernels
        self.fallback_name = fallback_name
        self.fallback = fallback
        self.accepts = accepts
        self._passed: set[tuple[Any, ...]] = set()
        self._failed: set[tuple[str, torch.device]] = set()

    @classmethod
    def of_module(cls, name: str, module: str, fallback_name: str, fallback: Any) -> "Checked":
        try:
            kernels = importlib.import_module(module)
        except Exception as error:  # a broken install can raise anything
            log.warning(
                f"The {name} backend needs Triton, which did not load ({_one_line(error)}). "
                f"All operators fall back to the {fallback_name} backend, which is slower."
            )
            kernels = None
        return cls(name, kernels, fallback_name, fallback)

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if operator not in PROBES:
            raise AttributeError(operator)
        function = partial(self._run, operator) if hasattr(self.kernels, operator) else getattr(self.fallback, operator)
        setattr(self, operator, function)
        return function

    def check(self, operator: str, variant: tuple[Any, ...], device: torch.device) -> str | None:
        """What is wrong with the kernel, if anything."""
        try:
            return compare_with_twin(
                operator, getattr(self.kernels, operator), make_arguments(operator, variant), device
            )
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error):
                raise  # not the kernel's fault; the check runs again on the retry
            return f"it failed to compile or run ({_one_line(error)})"

    def _run(self, operator: str, *arguments: Any) -> Any:
        trusted = self.accepts(operator, *arguments) and self._is_trusted(operator, arguments)
        return getattr(self.kernels if trusted else self.fallback, operator)(*arguments)

    def _is_trusted(self, operator: str, arguments: tuple[Any, ...]) -> bool:
        device, variant = arguments[0].device, PROBES[operator].variant(*arguments)
        key = operator, device, variant, torch.backends.cuda.matmul.fp32_precision
        if (operator, device) not in self._failed and key not in self._passed:
            if problem := self.check(operator, variant, device):
                self._failed.add((operator, device))
                log.warning(
                    f"The {self.name} backend's {operator} did not pass its self-check on {device}: {problem}. "
                    f"That operator falls back to the {self.fallback_name} backend. `pcdet doctor` checks them all."
                )
            else:
                self._passed.add(key)
        return (operator, device) not in self._failed


def _one_line(error: Exception) -> str:
    """The first, or the last of Triton's, which begins with the kernel's source."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if type(error).__name__ == 'CompilationError' else 0][:200]}"
