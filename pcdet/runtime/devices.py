"""Choosing a device, and what depends on its kind: memory, seeds and mixed precision."""

import gc
import random
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from pcdet.errors import ConfigError, counted
from pcdet.ops.device_health import check_device

_HALF_PRECISIONS = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def device_of(model: torch.nn.Module) -> torch.device:
    """The device that holds the model's weights."""
    return next(model.parameters()).device


def choose_device(name: str | None, local_rank: int = 0) -> torch.device:
    """The device that `--device` names, once it has been seen to work.

    Args:
        name: such as `cpu`, `cuda` or `cuda:1`. None or `auto` takes a GPU if there is one, and the CPU otherwise.
        local_rank: this process's number on its machine. It picks the GPU if the name does not.

    Raises:
        ConfigError: if there is no such device, or it does not work.
    """
    try:
        device = _named_or_default(name)
        if device.type == "cuda":
            device = _select_gpu(device, local_rank)
        check_device(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        fix = "use --device cpu, cuda or cuda:N"
        if "no kernel image" in str(error):
            fix = "install a build of torch that supports this GPU, or use --device cpu"
        reason = str(error).splitlines()[0]
        raise ConfigError(f"the device {name or 'cuda'} cannot be used: {reason}", fix=fix) from error
    return device


def _named_or_default(name: str | None) -> torch.device:
    if name is not None and name != "auto":
        return torch.device(name)
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("cpu")


def _select_gpu(device: torch.device, local_rank: int) -> torch.device:
    """Give the GPU an index if it has none, and make it torch's current one."""
    count = torch.cuda.device_count()
    if device.index is not None:
        index = device.index
    elif count == 1:  # a scheduler may show each task only its own GPU
        index = 0
    else:
        index = local_rank
    if index >= count:
        raise RuntimeError(f"torch {torch.__version__} sees {count} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    """For a log: the GPU with its model, or the CPU with its number of threads."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "cpu":
        return f"cpu ({counted(torch.get_num_threads(), 'thread')})"
    return str(device)


def free_memory(device: torch.device) -> None:
    """Give cached memory back, for libraries that allocate outside torch and against fragmentation."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def seed_everything(*entropy: int) -> None:
    """Seed the global generators of torch, numpy and Python from some numbers, such as a seed, a step and a rank."""
    sequence = np.random.SeedSequence([len(entropy), *entropy])
    seed = int(sequence.generate_state(1)[0])
    # Not torch.manual_seed, which queues a stack trace for every absent kind of device.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002  (users' modules draw from it)
    random.seed(seed)


def amp_dtype(device: torch.device, name: str = "auto") -> torch.dtype:
    """The half-precision type that `OPTIMIZATION.AMP_DTYPE` names.

    bfloat16 has float32's range and needs no loss scaling, so `auto` takes it wherever it is native.
    """
    if name != "auto":
        return _HALF_PRECISIONS[name]
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Mixed precision with `dtype`. With None, the block runs as it is."""
    if dtype is None:
        return nullcontext()
    return torch.autocast(device.type, dtype)
