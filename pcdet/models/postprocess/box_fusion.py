"""Box fusion: in place of NMS, boxes that nearly coincide are averaged."""

import torch
from torch import Tensor

from pcdet.models.postprocess.settings import BoxFusionSettings
from pcdet.ops.transfers import upload
from pcdet.structures.geometry import wrap_angle

_WIDEST_TURN = 1.5  # radians from a cluster's best box, for a heading that counts


def fuse(boxes: Tensor, ious: Tensor, settings: BoxFusionSettings) -> tuple[Tensor, Tensor]:
    """Cluster a frame's boxes by their overlap from above, and average each cluster.

    Args:
        boxes: `[N, 7 or more]`, best first.
        ious: `[N, N]` on the host: their bird's-eye IoUs.
        settings: The overlaps at which a box joins a cluster, or is dropped.

    Returns:
        The row of each cluster's best box, `[K]`, and the cluster's mean box, `[K, 7 or more]`.
    """
    clusters = _cluster(ious.tolist(), settings)
    leaders = upload(torch.tensor(list(clusters), dtype=torch.int64), boxes.device)
    is_member = torch.zeros(len(clusters), len(boxes), dtype=boxes.dtype)
    for cluster, rows in enumerate(clusters.values()):
        is_member[cluster, rows] = 1
    is_member = upload(is_member, boxes.device)

    fused = (is_member[..., None] * boxes).sum(1) / is_member.sum(1, keepdim=True)

    # Angles wrap, so headings are averaged as turns from the leader's. A box that faces the other way has no say.
    turns = wrap_angle(boxes[:, 6] - boxes[leaders, 6:7])
    agrees = is_member * (turns.abs() < _WIDEST_TURN)
    fused[:, 6] = boxes[leaders, 6] + (agrees * turns).sum(1) / agrees.sum(1)
    return leaders, fused


def _cluster(ious: list[list[float]], settings: BoxFusionSettings) -> dict[int, list[int]]:
    """The rows of each cluster, by the row that leads it. A box is judged against the leader that it overlaps most."""
    clusters: dict[int, list[int]] = {}
    for row, overlaps in enumerate(ious):
        leader = max(clusters, key=overlaps.__getitem__, default=None)
        if leader is None or overlaps[leader] < settings.drop_iou:
            clusters[row] = [row]
        elif overlaps[leader] >= settings.join_iou:
            clusters[leader].append(row)
    return clusters
