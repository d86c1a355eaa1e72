"""What the heads' losses share. They are element-wise: the caller weighs and sums them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pcdet.errors import ConfigError


def sigmoid_focal_loss(logits: Tensor, is_target: Tensor, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
    """Lin et al., 2017. `is_target` is bool, of the same shape as `logits`."""
    against = logits.where(~is_target, -logits)  # the logit of the wrong answer
    weight = (1 - alpha) + (2 * alpha - 1) * is_target.to(logits.dtype)
    return weight * against.sigmoid() ** gamma * functional.softplus(against)


def smooth_l1_loss(error: Tensor, beta: float = 1 / 9) -> Tensor:
    """Quadratic within `beta` of zero, linear beyond."""
    return functional.smooth_l1_loss(error, error.new_zeros(()).expand_as(error), reduction="none", beta=beta)


def heatmap_focal_loss(logits: Tensor, heat: Tensor) -> Tensor:
    """CornerNet's: a peak of the target `heat` is positive, and the cells around it are forgiven in part."""
    score = logits.sigmoid().clamp(1e-4, 1 - 1e-4)
    return -((1 - score) ** 2 * score.log()).where(heat == 1, (1 - heat) ** 4 * score**2 * (1 - score).log())


def code_error(codes: Tensor, targets: Tensor) -> Tensor:
    """Zero where the target is not finite, as an unknown velocity is."""
    return codes - targets.where(targets.isfinite(), codes.detach())


def code_weights(given: Sequence[float] | None, size: int) -> Tensor:
    if given is not None and len(given) != size:
        raise ConfigError(f"the head has {len(given)} code_weights", fix=f"give {size}, one for each value of its code")
    return torch.tensor(given or [1.0] * size, dtype=torch.float32)


def label_boxes(gt_boxes: Tensor, columns: int) -> Tensor:
    """`[B, M, columns + 1]` with M at least 1: the boxes as far as a head predicts them, then the class."""
    if gt_boxes.shape[2] <= columns:
        raise ConfigError("the head predicts velocities, but the labels have none", fix="take them out of the head")
    labels = torch.cat([gt_boxes[..., :columns], gt_boxes[..., -1:]], dim=-1)
    return labels if labels.shape[1] else functional.pad(labels, (0, 0, 0, 1))


def worth_computing(mask: Tensor) -> Any:
    """An index that keeps at least the true entries. It keeps all where counting them would wait for a device."""
    return mask.nonzero(as_tuple=True) if mask.is_cpu else ...
