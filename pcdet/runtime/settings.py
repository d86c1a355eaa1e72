"""The RUNTIME block of a config."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from pcdet.config.settings import Settings
from pcdet.ops.backend import BackendName, check_backend, use_backend


class RuntimeSettings(Settings):
    """`RUNTIME`: which kernels compute the operators, and with what precision."""

    backend: BackendName = "auto"
    """The operators' backend; `auto` chooses by the device. The environment variable `PCDET_BACKEND` overrides it."""
    tf32: bool | None = None
    """Whether a GPU may multiply float32 in TF32. Null leaves torch's defaults: on for convolutions, dense and
    sparse, and off for other products."""
    deterministic: bool = False
    """Whether a GPU must give the same bits on every run, as a CPU always does. Otherwise cuDNN times its algorithms
    for each new shape and takes the fastest, and a few of torch's sums have no fixed order."""

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """Put the settings into force for the length of the block, and check that the backend can serve `device`."""
        with ExitStack() as stack:
            if self.tf32 is not None:
                stack.enter_context(_allowing_tf32(self.tf32))
            if device.type == "cuda":
                stack.enter_context(_choosing_algorithms(self.deterministic))
            if self.backend != "auto" and not os.environ.get("PCDET_BACKEND"):
                stack.enter_context(use_backend(self.backend))
            check_backend(device)
            yield


@contextmanager
def _allowing_tf32(allowed: bool) -> Iterator[None]:
    """Set both of torch's switches: that of matrix products, and that of cuDNN, which sparse layers follow."""
    matmul_before = torch.backends.cuda.matmul.allow_tf32
    cudnn_before = torch.backends.cudnn.allow_tf32
    try:
        torch.backends.cuda.matmul.allow_tf32 = allowed
        torch.backends.cudnn.allow_tf32 = allowed
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = matmul_before
        torch.backends.cudnn.allow_tf32 = cudnn_before


@contextmanager
def _choosing_algorithms(deterministic: bool) -> Iterator[None]:
    """By their speed, or else among those that repeat their bits. A program that has asked torch for those gets them.

    An operator that has no such algorithm draws torch's warning.
    """
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    switches_on = deterministic and not was_deterministic
    benchmark_before = torch.backends.cudnn.benchmark
    try:
        torch.backends.cudnn.benchmark = not (deterministic or was_deterministic or torch.backends.cudnn.deterministic)
        if switches_on:
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield
    finally:
        torch.backends.cudnn.benchmark = benchmark_before
        if switches_on:
            torch.use_deterministic_algorithms(False)
