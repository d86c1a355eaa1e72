"""Runs a kernel's comparison with its reference so that no way of failing goes unexplained.

A kernel can be wrong, fail to compile, leave the GPU unusable, or kill the process. The first two only cost speed,
since a fallback takes over. The last two need a new process, which has to know what to leave out.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from pcdet.ops.device_health import DeviceLost, check_device, is_fatal, is_shortage

_LONGEST_SUMMARY = 200  # characters


class SelfCheckWatcher(NamedTuple):
    """Lets the next process know which kernel killed this one in its self-check.

    Attributes:
        note: Gets "backend.operator" before a check, and "" once the device has survived it.
        left_out: Kernels, named like that, which are not tried again.
    """

    note: Callable[[str], None]
    left_out: Collection[str]


# For the whole process, because a gradient's kernel is checked on autograd's thread.
_watchers = [SelfCheckWatcher(note=lambda kernel: None, left_out=())]


@contextmanager
def watching_self_checks(watcher: SelfCheckWatcher) -> Iterator[None]:
    """Tells `watcher` of every self-check within the block."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def run_self_check(kernel: str, compare: Callable[[], str | None], device: torch.device) -> str | None:
    """Finds out what is wrong with a kernel, if anything.

    Args:
        kernel: Its name, as "backend.operator".
        compare: Runs the kernel, and says how it differs from the reference.
        device: Where it runs.

    Raises:
        DeviceLost: if the device does not work, before the check or after it. No fallback would help then.
    """
    watcher = _watchers[-1]
    if kernel in watcher.left_out:
        return "it killed an earlier process of this run"
    check_device(device)  # an earlier kernel's late error is not this one's
    watcher.note(kernel)
    try:
        problem = _find_problem(compare, device)
    except DeviceLost as error:  # the note stays, for the next process
        raise DeviceLost(f"the self-check of {kernel} cost the device ({summarise_error(error)})") from error
    except BaseException:
        watcher.note("")
        raise
    watcher.note("")
    return problem


def _find_problem(compare: Callable[[], str | None], device: torch.device) -> str | None:
    """An error counts as the kernel's problem, unless it is the device's or a lack of memory."""
    try:
        return compare()
    except Exception as error:
        if is_fatal(error):
            raise DeviceLost(str(error)) from error
        check_device(device)
        if is_shortage(error):
            raise  # not the kernel's fault; the check runs again on the retry
        return f"it failed to compile or run ({summarise_error(error)})"


def summarise_error(error: Exception) -> str:
    """An error's type, and the one line of its message that says most."""
    kind = type(error).__name__
    lines = str(error).strip().splitlines() or [""]
    line = lines[0]
    if kind == "CompilationError":  # Triton's begins with the kernel's source
        line = lines[-1]
    return f"{kind}: {line[:_LONGEST_SUMMARY]}"
