"""Hungarian matching: pairs queries with labels, one to one, at the least total cost."""

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from pcdet.config.settings import LowerCaseSettings
from pcdet.models.targets.losses import sigmoid_focal_loss
from pcdet.ops import VoxelGrid, boxes_iou_3d
from pcdet.ops.transfers import upload

UNMATCHED = -1
_WORST_COST = 1e6  # stands for a cost that is not finite


class CostSettings(LowerCaseSettings):
    """One term of the matching cost."""

    weight: NonNegativeFloat = 0.25
    """The term's factor in the total cost."""


class FocalCostSettings(LowerCaseSettings):
    """The class term of the matching cost: how much a query's focal loss changes if it takes the label's class."""

    weight: NonNegativeFloat = 0.15
    """The term's factor in the total cost."""
    alpha: float = Field(default=0.25, ge=0, le=1)
    """The focal loss's weight of a positive. A negative has one minus this."""
    gamma: NonNegativeFloat = 2.0
    """The focal loss's exponent. The higher it is, the less an easy example counts."""


class HungarianSettings(LowerCaseSettings):
    """What it costs to pair a query with a label."""

    cls_cost: FocalCostSettings = FocalCostSettings()
    """The cost of a low score for the label's class."""
    reg_cost: CostSettings = CostSettings()
    """The cost of the L1 distance between the centres in x and y, as a share of the range."""
    iou_cost: CostSettings = CostSettings()
    """The reward for the boxes' 3D IoU."""
    true_heights: bool = False
    """Whether that IoU takes z for a box's centre, as MSMDFusion does. OpenPCDet's takes it for the bottom."""


@torch.no_grad()
def matching_costs(
    boxes: Tensor, logits: Tensor, gt_boxes: Tensor, gt_classes: Tensor, settings: HungarianSettings, grid: VoxelGrid
) -> Tensor:
    """The cost of pairing each of Q queries with each of M labels.

    Args:
        boxes: The queries' boxes, `[B, Q, 7 or 9]`.
        logits: The queries' class logits, `[B, Q, classes]`.
        gt_boxes: `[B, M, 7 or 9]`.
        gt_classes: `[B, M]` int64, counted from 0.
        settings: The terms' weights.
        grid: Its extent is the unit of the distances.

    Returns:
        `[B, Q, M]`.
    """
    queries = logits.shape[1]
    pair_logits = logits.gather(2, gt_classes[:, None].expand(-1, queries, -1))
    class_cost = _focal_cost(pair_logits, settings.cls_cost)

    if not settings.true_heights:
        boxes = _standing_on_z(boxes)
        gt_boxes = _standing_on_z(gt_boxes)
    predicted, labelled = torch.broadcast_tensors(boxes[:, :, None, :7], gt_boxes[:, None, :, :7])
    along_x = (predicted[..., 0] - labelled[..., 0]).abs() / grid.extent[0]
    along_y = (predicted[..., 1] - labelled[..., 1]).abs() / grid.extent[1]
    distance = along_x + along_y
    iou = boxes_iou_3d(predicted.flatten(0, 2), labelled.flatten(0, 2), aligned=True).view_as(pair_logits)
    return settings.cls_cost.weight * class_cost + settings.reg_cost.weight * distance - settings.iou_cost.weight * iou


def assign(costs: Tensor, used: Tensor) -> Tensor:
    """Find the cheapest pairing in each frame, with one host read for the batch.

    Args:
        costs: `[B, Q, M]`.
        used: `[B, M]` bool, which is false for padding.

    Returns:
        `[B, Q]` int64: each query's label, or `UNMATCHED`.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    finite_costs = costs.nan_to_num(_WORST_COST, _WORST_COST, _WORST_COST)
    on_host = finite_costs.where(used[:, None], torch.nan).cpu().numpy()  # NaN carries `used` along in the one read
    chosen = np.full(costs.shape[:2], UNMATCHED)
    for frame, frame_costs in enumerate(on_host):
        gt_rows = np.flatnonzero(np.isfinite(frame_costs[0]))
        queries, columns = linear_sum_assignment(frame_costs[:, gt_rows])
        chosen[frame, queries] = gt_rows[columns]
    return upload(torch.from_numpy(chosen), costs.device)


def _focal_cost(logits: Tensor, settings: FocalCostSettings) -> Tensor:
    """Each logit's loss as a positive, less the loss that it would have had as a negative."""
    everywhere = torch.ones_like(logits, dtype=torch.bool)
    as_positive = sigmoid_focal_loss(logits, everywhere, settings.alpha, settings.gamma)
    as_negative = sigmoid_focal_loss(logits, ~everywhere, settings.alpha, settings.gamma)
    return as_positive - as_negative


def _standing_on_z(boxes: Tensor) -> Tensor:
    """Raise the boxes by half their height, because the published recipe's overlap takes z for the bottom."""
    raised_z = boxes[..., 2:3] + boxes[..., 5:6] / 2
    return torch.cat([boxes[..., :2], raised_z, boxes[..., 3:7]], dim=-1)
