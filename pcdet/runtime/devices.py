"""Choosing a device, and what depends on its kind."""

import gc
import random
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from pcdet.errors import ConfigError
from pcdet.ops.device_health import check_device


def device_of(model: torch.nn.Module) -> torch.device:
    """The device that holds the model's weights."""
    return next(model.parameters()).device


def choose_device(name: str | None, local_rank: int = 0) -> torch.device:
    """The named device. By default this rank's GPU, or the CPU if there is none."""
    fix = "use --device cpu, cuda or cuda:N"
    try:
        device = torch.device(name if name not in (None, "auto") else "cuda" if torch.cuda.is_available() else "cpu")
        if device.type == "cuda":
            device = _usable_gpu(device, local_rank)
        check_device(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        if "no kernel image" in str(error):
            fix = "install a build of torch that supports this GPU, or use --device cpu"
        raise ConfigError(
            f"the device {name or 'cuda'} cannot be used: {str(error).splitlines()[0]}", fix=fix
        ) from error
    return device


def _usable_gpu(device: torch.device, local_rank: int) -> torch.device:
    count = torch.cuda.device_count()
    # A scheduler may show each task only its own GPU.
    index = device.index if device.index is not None else 0 if count == 1 else local_rank
    if index >= count:
        raise RuntimeError(f"torch {torch.__version__} sees {count} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


def free_memory(device: torch.device) -> None:
    """Give cached memory back, for libraries that allocate outside torch and against fragmentation."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def seed_everything(*entropy: int) -> None:
    """Seed the global generators of torch, numpy and Python."""
    seed = int(np.random.SeedSequence([len(entropy), *entropy]).generate_state(1)[0])
    # Not torch.manual_seed, which queues a stack trace for every absent kind of device.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002  (users' modules draw from it)
    random.seed(seed)


def amp_dtype(device: torch.device, name: str = "auto") -> torch.dtype:
    """bfloat16 has float32's range and needs no loss scaling, so `auto` takes it wherever it is native."""
    if name != "auto":
        return {"float16": torch.float16, "bfloat16": torch.bfloat16}[name]
    lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if lacks_bfloat16 else torch.bfloat16


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)
