"""Optimisers, and their schedules. A schedule is a function of the step, so a checkpoint needs no state for it."""

import math
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from pcdet.training.muon import Muon
from pcdet.training.settings import OptimizationSettings

_ONE_CYCLE_FINAL_DIVISOR = 1e4  # one-cycle ends this far below its start
_COSINE_FINAL_DIVISOR = 1000  # cosine annealing heads for this far below its peak


def build_optimizer(model: nn.Module, settings: OptimizationSettings) -> torch.optim.Optimizer:
    """The optimiser that `OPTIMIZATION.OPTIMIZER` names, over the model's trainable parameters."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.optimizer == "muon_onecycle":
        return Muon(parameters, betas=settings.betas or (0.9, 0.99), **options)
    if parameters[0].device.type in ("cpu", "cuda"):
        options["fused"] = True  # a fused update needs no temporaries, so it cannot run out of memory halfway
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=settings.momentum, **options)
    if settings.optimizer == "adam":
        return torch.optim.Adam(parameters, betas=settings.betas or (0.9, 0.999), **options)
    return torch.optim.AdamW(_parameter_groups(model, parameters), betas=settings.betas or (0.9, 0.99), **options)


def _parameter_groups(model: nn.Module, parameters: list[nn.Parameter]) -> list[dict[str, list[nn.Parameter]]]:
    """AdamW's groups, which all decay alike.

    The first two, of other layers and of BatchNorms, exist so that the saved state has OpenPCDet's order. A third has
    what OpenPCDet leaves untrained, if the model has any of that: the parameters of modules that have children.
    """
    group_of: dict[nn.Parameter, int] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            group_of[parameter] = _group_number(module)

    count = max(1, *group_of.values()) + 1
    groups: list[list[nn.Parameter]] = [[] for _ in range(count)]
    for parameter in parameters:
        groups[group_of[parameter]].append(parameter)
    return [{"params": group} for group in groups]


def _group_number(module: nn.Module) -> int:
    if list(module.children()):
        return 2
    if isinstance(module, _BatchNorm):
        return 1
    return 0


def apply_schedule(
    optimizer: torch.optim.Optimizer, settings: OptimizationSettings, step: int, steps_per_epoch: int
) -> float:
    """Set the learning rate for `step`, counted from 0, and return it. Two of the schedules cycle the momentum too."""
    beta1 = None
    if settings.optimizer in ("adam_onecycle", "muon_onecycle"):
        lr, beta1 = _one_cycle(settings, step, settings.num_epochs * steps_per_epoch)
    elif settings.optimizer == "adam_cosineanneal":
        lr = _cosine_annealing(settings, step, step // steps_per_epoch)
        _, beta1 = _one_cycle(settings, step, settings.num_epochs * steps_per_epoch)
    elif settings.optimizer == "adamw" and step < settings.warmup_iter:
        first_lr = settings.lr / settings.div_factor
        lr = first_lr + (settings.lr - first_lr) * step / settings.warmup_iter
    else:
        lr = _step_decay(settings, step / steps_per_epoch)
    for group in optimizer.param_groups:
        group["lr"] = lr
        if beta1 is not None:
            group["betas"] = (beta1, group["betas"][1])
    return lr


def _along_cosine(start: float, end: float, fraction: float) -> float:
    """From `start` to `end` along half a cosine wave, as `fraction` goes from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def _one_cycle(settings: OptimizationSettings, step: int, total_steps: int) -> tuple[float, float]:
    """The learning rate rises and then falls far below its start, while the momentum does the opposite."""
    peak_step = int(settings.pct_start * total_steps)
    first_lr = settings.lr / settings.div_factor
    high_momentum, low_momentum = settings.moms
    if step < peak_step:
        fraction = step / peak_step
        lr = _along_cosine(first_lr, settings.lr, fraction)
        momentum = _along_cosine(high_momentum, low_momentum, fraction)
    else:
        fraction = (step - peak_step) / (total_steps - peak_step)
        lr = _along_cosine(settings.lr, first_lr / _ONE_CYCLE_FINAL_DIVISOR, fraction)
        momentum = _along_cosine(low_momentum, high_momentum, fraction)
    return lr, momentum


def _cosine_annealing(settings: OptimizationSettings, step: int, epoch: int) -> float:
    """A linear warm-up by step from a third of the rate, and then a fall by epoch."""
    if step < settings.warmup_iter:
        return settings.lr * (1 + 2 * step / settings.warmup_iter) / 3
    return _along_cosine(settings.lr, settings.lr / _COSINE_FINAL_DIVISOR, epoch / settings.num_epochs)


def _step_decay(settings: OptimizationSettings, epoch: float) -> float:
    """Any warm-up, and then a drop at each of the listed epochs."""
    if settings.lr_warmup and epoch < settings.warmup_epoch:
        return _along_cosine(settings.lr / settings.div_factor, settings.lr, epoch / settings.warmup_epoch)
    drops = sum(epoch >= boundary for boundary in settings.decay_step_list)
    return max(settings.lr * settings.lr_decay**drops, settings.lr_clip)


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """Make the optimiser's state now, while memory is free: an update that fails halfway cannot be undone.

    It takes a step at a learning rate of 0, and zeroes the state that this leaves: for these optimisers, a state of
    zeros is the same as none. The gradients must exist.
    """
    groups = optimizer.param_groups
    is_known = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, Muon)
    has_dampening = any(group.get("dampening") for group in groups)  # which SGD leaves out of its first step only
    if optimizer.state or not is_known or has_dampening:
        return

    rates = [group["lr"] for group in groups]
    for group in groups:
        group["lr"] = 0 * group["lr"]  # it may be a tensor
    optimizer.step()
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate

    for state in optimizer.state.values():
        for value in state.values():
            if torch.is_tensor(value):
                value.zero_()
