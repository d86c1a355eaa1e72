"""Element-wise losses that heads share. The caller weighs and sums them."""

from torch import Tensor
from torch.nn import functional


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
