"""The RUNTIME block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from pcdet.config.settings import Settings
from pcdet.ops.backend import BackendName, check_backend, use_backend


class Runtime(Settings):
    backend: BackendName = "auto"  # PCDET_BACKEND goes before it
    tf32: bool | None = None  # None leaves torch's defaults: on for dense convolutions, off for sparse ones

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        switches: tuple[Any, ...] = () if self.tf32 is None else (torch.backends.cuda.matmul, torch.backends.cudnn)
        before = [switch.allow_tf32 for switch in switches]
        from_config = self.backend != "auto" and not os.environ.get("PCDET_BACKEND")
        try:
            for switch in switches:
                switch.allow_tf32 = self.tf32
            with use_backend(self.backend) if from_config else nullcontext():
                check_backend(device)
                yield
        finally:
            for switch, allowed in zip(switches, before, strict=True):
                switch.allow_tf32 = allowed
