"""Whether a device still works. After an assert or a bad address, a GPU fails every call until the process ends."""

import re

import torch

_FATAL_MESSAGES = (
    r"device-side assert\b",  # not "assertions": torch's hint under every CUDA error has that word
    r"illegal (memory access|instruction)",
    r"misaligned address",
    r"unspecified launch failure",
    r"launch timed out",
    r"uncorrectable (ECC|NVLink)",
    r"CUDA error: unknown error",
    r"cuda (execution )?failed with error (7\d\d|999)\b",
)
_FATAL = re.compile("|".join(_FATAL_MESSAGES), re.IGNORECASE)


class DeviceLost(RuntimeError):
    """The device failed when it was asked whether it works."""


def is_fatal(error: BaseException) -> bool:
    """Whether the error itself says that the device is lost."""
    return isinstance(error, DeviceLost) or _FATAL.search(str(error)) is not None


def is_shortage(error: BaseException) -> bool:
    """Whether the error says that memory ran out, on the device or on the host."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error)


def check_device(device: torch.device) -> None:
    """Launches a kernel and waits for it, which brings out any error of earlier ones. It costs a host read.

    Raises:
        DeviceLost: if that fails for any other reason than a lack of memory.
    """
    if device.type == "cpu":  # its errors are neither late nor lasting
        return
    try:
        torch.zeros(1).to(device).add(1).item()
    except Exception as error:
        if is_fatal(error) or not is_shortage(error):
            raise DeviceLost(str(error)) from error
