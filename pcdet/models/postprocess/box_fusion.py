"""Instead of NMS, boxes that nearly coincide are averaged."""

import torch
from pydantic import Field
from torch import Tensor

from pcdet.config.settings import Settings
from pcdet.ops import boxes_iou_bev
from pcdet.structures.geometry import wrap_angle

_WIDEST_TURN = 1.5  # radians from a cluster's first box, for a heading that counts


class BoxFusion(Settings):
    join_iou: float = Field(default=0.85, gt=0, le=1)
    drop_iou: float = Field(default=0.03, gt=0, le=1)


def fuse(boxes: Tensor, settings: BoxFusion) -> tuple[Tensor, Tensor]:
    """`boxes: [N, 7 or more]`, best first -> the row that leads each cluster, and the cluster's mean box."""
    clusters: dict[int, list[int]] = {}
    for row, overlaps in enumerate(boxes_iou_bev(boxes, boxes).tolist()):
        leader = max(clusters, key=overlaps.__getitem__, default=None)
        if leader is None or overlaps[leader] < settings.drop_iou:
            clusters[row] = [row]
        elif overlaps[leader] >= settings.join_iou:
            clusters[leader].append(row)
    members = torch.zeros(len(clusters), len(boxes), dtype=boxes.dtype)
    for number, rows in enumerate(clusters.values()):
        members[number, rows] = 1
    leaders, members = torch.tensor(list(clusters), dtype=torch.int64).to(boxes.device), members.to(boxes.device)
    fused = (members[..., None] * boxes).sum(1) / members.sum(1, keepdim=True)
    turns = wrap_angle(boxes[:, 6] - boxes[leaders, 6:7])
    agreeing = members * (turns.abs() < _WIDEST_TURN)
    fused[:, 6] = boxes[leaders, 6] + (agreeing * turns).sum(1) / agreeing.sum(1)
    return leaders, fused
