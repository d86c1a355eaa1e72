"""A backend that has to earn trust: each kernel is compared with its plain-torch twin before its first use."""

import importlib
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from pcdet.console import log
from pcdet.ops.device_health import DeviceLost, check_device, is_fatal, is_shortage
from pcdet.ops.probes import PROBES, compare_with_reference, make_arguments


class SelfCheckWatcher(NamedTuple):
    """A kernel can kill the process in its self-check. This lets the next process know which one did."""

    note: Callable[[str], None]  # gets "backend.operator" before a check, and "" once the device has survived it
    left_out: Collection[str]  # kernels, named like that, which are not tried again


_watchers = [SelfCheckWatcher(lambda kernel: None, ())]


@contextmanager
def watching_self_checks(watcher: SelfCheckWatcher) -> Iterator[None]:
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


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
        """What is wrong with the kernel, if anything.

        Raises:
            DeviceLost: if the device does not work, before the check or after it. No fallback would help then.
        """
        kernel = f"{self.name}.{operator}"
        watcher = _watchers[-1]
        if kernel in watcher.left_out:
            return "it killed an earlier process of this run"
        check_device(device)  # an earlier kernel's late error is not this one's
        watcher.note(kernel)
        try:
            problem = self._compare(operator, variant, device)
        except DeviceLost as error:
            raise DeviceLost(f"the self-check of {kernel} cost the device ({_one_line(error)})") from error
        except BaseException:
            watcher.note("")
            raise
        watcher.note("")
        return problem

    def _compare(self, operator: str, variant: tuple[Any, ...], device: torch.device) -> str | None:
        try:
            arguments = make_arguments(operator, variant)
            return compare_with_reference(operator, getattr(self.kernels, operator), arguments, device)
        except Exception as error:
            if is_fatal(error):
                raise DeviceLost(str(error)) from error
            check_device(device)
            if is_shortage(error):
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
