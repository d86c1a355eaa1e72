"""What the heads' losses share. The losses are element-wise: the caller weighs and sums them."""

from collections.abc import Sequence
from types import EllipsisType

import torch
from torch import Tensor
from torch.nn import functional

from pcdet.errors import ConfigError

Index = tuple[Tensor, ...] | EllipsisType

PRIOR_LOGIT = -2.19  # a score of 0.1, from which a heatmap starts
_LEAST_SCORE = 1e-4  # keeps the logarithms of a score and of its complement finite


def sigmoid_focal_loss(logits: Tensor, is_target: Tensor, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
    """Binary cross-entropy that fades for easy examples (focal loss; Lin et al., 2017).

    Nearly all anchors are plain background. Without the fading their many small losses would drown the objects'.

    Args:
        logits: Of any shape.
        is_target: Bool, of the same shape: where the right answer is yes.
        alpha: The weight of the targets. Everything else has `1 - alpha`.
        gamma: The loss is multiplied by the wrong answer's probability to this power.

    Returns:
        The loss of each logit.
    """
    wrong_logits = logits.where(~is_target, -logits)
    weight = (1 - alpha) + (2 * alpha - 1) * is_target.to(logits.dtype)
    return weight * wrong_logits.sigmoid() ** gamma * functional.softplus(wrong_logits)


def smooth_l1_loss(error: Tensor, beta: float = 1 / 9) -> Tensor:
    """A loss that is quadratic within `beta` of zero, and linear beyond."""
    zeros = error.new_zeros(()).expand_as(error)
    return functional.smooth_l1_loss(error, zeros, reduction="none", beta=beta)


def heatmap_focal_loss(logits: Tensor, heatmap: Tensor) -> Tensor:
    """The focal loss for Gaussian heatmaps (CornerNet; Law and Deng, 2018).

    Only a peak is positive. The cells around it are negatives, and are forgiven the more the closer they lie.

    Args:
        logits: Of any shape.
        heatmap: The target, of the same shape: exactly 1 at a peak, and falling towards 0 around it.

    Returns:
        The loss of each logit.
    """
    score = logits.sigmoid().clamp(_LEAST_SCORE, 1 - _LEAST_SCORE)
    at_peak = (1 - score) ** 2 * score.log()
    elsewhere = (1 - heatmap) ** 4 * score**2 * (1 - score).log()
    return -at_peak.where(heatmap == 1, elsewhere)


def distance_iou_loss(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """One minus the distance-IoU (Zheng et al., 2020), which has a gradient for boxes that are apart too.

    As in OpenPCDet, both headings are ignored: a box's length lies along x.

    Args:
        boxes: `[..., 7 or more]`.
        gt_boxes: Of the same shape.

    Returns:
        `[...]`, from 0 to 2.
    """
    centre, size = boxes[..., :3], boxes[..., 3:6]
    gt_centre, gt_size = gt_boxes[..., :3], gt_boxes[..., 3:6]
    low, high = centre - size / 2, centre + size / 2
    gt_low, gt_high = gt_centre - gt_size / 2, gt_centre + gt_size / 2
    intersection = _volume((high.minimum(gt_high) - low.maximum(gt_low)).clamp(min=0))
    iou = intersection / (_volume(size) + _volume(gt_size) - intersection)
    squared_diagonal = (high.maximum(gt_high) - low.minimum(gt_low)).square().sum(-1)
    squared_distance = (centre - gt_centre).square().sum(-1)
    return 1 - (iou - squared_distance / squared_diagonal).clamp(-1, 1)


def _volume(sizes: Tensor) -> Tensor:
    """The gradient of `prod` would ask the device whether there are zeros."""
    length, width, height = sizes.unbind(-1)
    return length * width * height


def code_error(codes: Tensor, targets: Tensor) -> Tensor:
    """`codes - targets`, but zero where the target is not finite, as an unknown velocity is."""
    return codes - targets.where(targets.isfinite(), codes.detach())


def code_weights(given: Sequence[float] | None, size: int) -> Tensor:
    """The `[size]` weights of a box code's values: those `given` in the config, or else ones."""
    if given is None:
        return torch.ones(size, dtype=torch.float32)
    if len(given) != size:
        raise ConfigError(f"the head has {len(given)} code_weights", fix=f"give {size}, one for each value of its code")
    return torch.tensor(given, dtype=torch.float32)


def label_boxes(gt_boxes: Tensor, columns: int) -> Tensor:
    """Cut the labels down to what a head predicts.

    Args:
        gt_boxes: `[B, M, 8 or 10]`: a box, then its class.
        columns: The values of a predicted box: 7, or 9 with velocities.

    Returns:
        `[B, M, columns + 1]`. A batch without labels gets one row of padding, so that maxima over M exist.

    Raises:
        ConfigError: If the head predicts velocities, and the labels have none.
    """
    if gt_boxes.shape[2] <= columns:
        raise ConfigError("the head predicts velocities, but the labels have none", fix="take them out of the head")
    gt_boxes = torch.cat([gt_boxes[..., :columns], gt_boxes[..., -1:]], dim=-1)
    if gt_boxes.shape[1] == 0:
        return functional.pad(gt_boxes, (0, 0, 0, 1))
    return gt_boxes


def worth_computing(mask: Tensor) -> Index:
    """An index that keeps at least the true entries of `mask`.

    A CPU saves work by keeping only those. On any other device, counting them would be a host read, so all are kept.
    """
    if mask.is_cpu:
        return mask.nonzero(as_tuple=True)
    return ...
