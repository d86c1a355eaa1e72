"""Optimisers, and their schedules as functions of the step."""

import math
from typing import Any

import torch
from torch import nn

from pcdet.training.settings import Optimization

_FINAL_DIVISOR = 1e4  # one-cycle ends this far below its start


def build_optimizer(model: nn.Module, settings: Optimization) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # A fused update needs no temporaries, so it cannot run out of memory halfway.
    fused = parameters[0].device.type in ("cpu", "cuda") or None
    common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": fused}
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=settings.momentum, **common)
    if settings.optimizer == "adam":
        return torch.optim.Adam(parameters, betas=settings.betas or (0.9, 0.999), **common)
    # All groups decay alike. The first two exist so that the saved state has OpenPCDet's order. The third has what
    # OpenPCDet leaves untrained: the parameters of modules that have children.
    group_of = {own: _group(module) for module in model.modules() for own in module.parameters(recurse=False)}
    numbers = range(max(1, *group_of.values()) + 1)
    groups = [{"params": [own for own in parameters if group_of[own] == number]} for number in numbers]
    return torch.optim.AdamW(groups, betas=settings.betas or (0.9, 0.99), **common)


def _group(module: nn.Module) -> int:
    return 2 if any(True for _ in module.children()) else int(isinstance(module, nn.modules.batchnorm._BatchNorm))


def apply_schedule(optimizer: torch.optim.Optimizer, settings: Optimization, step: int, steps_per_epoch: int) -> float:
    """Set the learning rate for `step`, counted from 0, and return it. One-cycle sets the momentum too."""
    if settings.optimizer == "adam_onecycle":
        lr, beta1 = _one_cycle(settings, step, settings.num_epochs * steps_per_epoch)
    elif settings.optimizer == "adam_cosineanneal":
        lr, beta1 = _annealed(settings, step, step // steps_per_epoch), None
    else:
        lr, beta1 = _stepped(settings, step / steps_per_epoch), None
    for group in optimizer.param_groups:
        group["lr"] = lr
        if beta1 is not None:
            group["betas"] = (beta1, group["betas"][1])
    return lr


def _ease(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def _one_cycle(settings: Optimization, step: int, steps: int) -> tuple[float, float]:
    peak = int(settings.pct_start * steps)
    low = settings.lr / settings.div_factor
    high_momentum, low_momentum = settings.moms
    if step < peak:
        return _ease(low, settings.lr, step / peak), _ease(high_momentum, low_momentum, step / peak)
    fraction = (step - peak) / (steps - peak)
    return _ease(settings.lr, low / _FINAL_DIVISOR, fraction), _ease(low_momentum, high_momentum, fraction)


def _annealed(settings: Optimization, step: int, epoch: int) -> float:
    if step < settings.warmup_iter:
        return settings.lr * (1 + 2 * step / settings.warmup_iter) / 3
    return _ease(settings.lr, settings.lr / 1000, epoch / settings.num_epochs)


def _stepped(settings: Optimization, epoch: float) -> float:
    if settings.lr_warmup and epoch < settings.warmup_epoch:
        return _ease(settings.lr / settings.div_factor, settings.lr, epoch / settings.warmup_epoch)
    drops = sum(epoch >= boundary for boundary in settings.decay_step_list)
    return max(settings.lr * settings.lr_decay**drops, settings.lr_clip)


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """Make Adam's or SGD's state now, while memory is free: an update that fails halfway cannot be undone.

    The gradients must exist. For these optimisers, a state of zeros is the same as none.
    """
    groups = optimizer.param_groups
    known = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
    if optimizer.state or not known or any(group.get("dampening") for group in groups):
        return
    rates = [group["lr"] for group in groups]
    for group in groups:
        group["lr"] = 0 * group["lr"]
    optimizer.step()
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    for state in optimizer.state.values():
        for value in filter(torch.is_tensor, state.values()):
            value.zero_()
