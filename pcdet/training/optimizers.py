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
    # Both groups decay alike. They exist so that the saved state has OpenPCDet's order.
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    in_norms = {parameter for module in norms for parameter in module.parameters()}
    groups = [{"params": [p for p in parameters if (p in in_norms) == wanted]} for wanted in (False, True)]
    return torch.optim.AdamW(groups, betas=settings.betas or (0.9, 0.99), **common)


def apply_schedule(optimizer: torch.optim.Optimizer, settings: Optimization, step: int, steps_per_epoch: int) -> float:
    """Set the learning rate for `step`, counted from 0, and return it. One-cycle sets the momentum too."""
    if settings.optimizer == "adam_onecycle":
        lr, beta1 = _one_cycle(settings, step, settings.num_epochs * steps_per_epoch)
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
    peak, low, (high_momentum, low_momentum) = (
        int(settings.pct_start * steps),
        settings.lr / settings.div_factor,
        settings.moms,
    )
    if step < peak:
        return _ease(low, settings.lr, step / peak), _ease(high_momentum, low_momentum, step / peak)
    fraction = (step - peak) / (steps - peak)
    return _ease(settings.lr, low / _FINAL_DIVISOR, fraction), _ease(low_momentum, high_momentum, fraction)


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
