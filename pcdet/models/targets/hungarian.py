"""Pairs queries with labels, one to one, at the least total cost."""

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from pcdet.config.settings import LowerCaseSettings
from pcdet.models.targets.losses import sigmoid_focal_loss
from pcdet.ops import VoxelGrid, boxes_iou_3d

_WORST_COST = 1e6


class Cost(LowerCaseSettings):
    weight: NonNegativeFloat = 0.25


class FocalCost(LowerCaseSettings):
    weight: NonNegativeFloat = 0.15
    alpha: float = Field(default=0.25, ge=0, le=1)
    gamma: NonNegativeFloat = 2.0


class Costs(LowerCaseSettings):
    cls_cost: FocalCost = FocalCost()
    reg_cost: Cost = Cost()
    iou_cost: Cost = Cost()


@torch.no_grad()
def matching_costs(
    boxes: Tensor, logits: Tensor, labels: Tensor, classes: Tensor, costs: Costs, grid: VoxelGrid
) -> Tensor:
    """`[B, Q, M]`, for queries' `boxes` and `logits: [B, Q, ...]`, and `labels: [B, M, 7]` of `classes: [B, M]`."""
    logits = logits.gather(2, classes[:, None].expand(-1, logits.shape[1], -1))
    yes, focal = torch.ones_like(logits, dtype=torch.bool), (costs.cls_cost.alpha, costs.cls_cost.gamma)
    naming = sigmoid_focal_loss(logits, yes, *focal) - sigmoid_focal_loss(logits, ~yes, *focal)
    ours, theirs = torch.broadcast_tensors(_on_their_z(boxes)[:, :, None], _on_their_z(labels)[:, None])
    distance = sum((ours[..., axis] - theirs[..., axis]).abs() / grid.extent[axis] for axis in (0, 1))
    iou = boxes_iou_3d(ours.flatten(0, 2), theirs.flatten(0, 2), aligned=True).view_as(logits)
    return costs.cls_cost.weight * naming + costs.reg_cost.weight * distance - costs.iou_cost.weight * iou


def _on_their_z(boxes: Tensor) -> Tensor:
    """The published recipe's overlap takes z for the bottom."""
    return torch.cat([boxes[..., :2], boxes[..., 2:3] + boxes[..., 5:6] / 2, boxes[..., 3:7]], dim=-1)


def assign(costs: Tensor, used: Tensor) -> Tensor:
    """Each query's label, or -1: int64 `[B, Q]`. `used: [B, M]` marks the labels. It reads the device once."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    finite = costs.nan_to_num(_WORST_COST, _WORST_COST, _WORST_COST)
    chosen = np.full(costs.shape[:2], -1)
    for frame, own in enumerate(finite.where(used[:, None], torch.nan).cpu().numpy()):
        labels = np.flatnonzero(np.isfinite(own[0]))
        queries, columns = linear_sum_assignment(own[:, labels])
        chosen[frame, queries] = labels[columns]
    return torch.from_numpy(chosen).to(costs.device)
