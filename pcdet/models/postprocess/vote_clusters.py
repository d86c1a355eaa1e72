"""Groups votes by object, for all frames at once and with no host read."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pcdet.models.postprocess.selection import suppress, take
from pcdet.models.postprocess.settings import NmsSettings
from pcdet.ops.window import opens_run

_MOST_VOTERS = 8192  # in a frame
_MOST_IN_NMS = 2048
_LEADER_IOU = 0.1
_RADIUS = 0.45  # around a leader's centre, as a share of its mean side
_SHARPNESS = 4  # a vote's weight is its score to this power
_KEY_RANGE = 1 << 20  # cells along an axis


class Clusters(NamedTuple):
    """K clusters in each of B frames, among each frame's best N votes.

    Attributes:
        voters: `[B, N]` int64: those votes' rows.
        weights: `[B, K, N]`: each one's share in each cluster.
        support: `[B, K]`: the sum of the members' scores.
        is_cluster: `[B, K]` bool. The other places are padding.
    """

    voters: Tensor
    weights: Tensor
    support: Tensor
    is_cluster: Tensor

    def mean(self, values: Tensor) -> Tensor:
        """`[R, C]` -> `[B, K, C]`: each cluster's weighted mean."""
        return self.weights @ values.index_select(0, self.voters.flatten()).view(*self.voters.shape, values.shape[1])


def cluster(boxes: Tensor, scores: Tensor, may_vote: Tensor, cell: Tensor, most: int, shuffled: bool) -> Clusters:
    """NMS picks a leader for each object, and the votes whose centres are near its own join it.

    Args:
        boxes: `[R, 7]`: the votes of all frames.
        scores: `[R]`, from 0 to 1.
        may_vote: `[B, R]` bool: those that take part in each frame.
        cell: `[3]` in metres. Of the votes whose centres share such a cell, only the best can lead.
        most: The most clusters in a frame.
        shuffled: Whether those are chosen partly by chance, so that training sees weak ones too.
    """
    scores, voters = _best_votes(scores.where(may_vote, 0))
    boxes = boxes[voters]

    may_lead = (scores > 0) & _is_first_in_its_cell(boxes[..., :2] / cell[:2])
    nms = {"NMS_THRESH": _LEADER_IOU, "NMS_PRE_MAXSIZE": _MOST_IN_NMS, "NMS_POST_MAXSIZE": _MOST_IN_NMS}
    survivors = suppress(boxes, scores, may_lead, NmsSettings.model_validate(nms))
    ranking = take(scores, survivors.rows) * survivors.is_chosen
    if shuffled:
        ranking = ranking * torch.rand_like(ranking)
    places = ranking.sort(dim=1, descending=True, stable=True).indices[:, :most]
    leaders = take(boxes, take(survivors.rows, places))

    dx = leaders[..., 0:1] - boxes[:, None, :, 0]
    dy = leaders[..., 1:2] - boxes[:, None, :, 1]
    radii = _RADIUS * (leaders[..., 3:4] + leaders[..., 4:5]) / 2
    is_member = (dx * dx + dy * dy <= radii * radii).to(scores.dtype)
    weights = is_member * scores[:, None] ** _SHARPNESS
    weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-20)
    return Clusters(voters, weights, (is_member @ scores[..., None])[..., 0], take(survivors.is_chosen, places))


def _best_votes(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The highest of `scores: [B, R]` and their rows, `[B, N]`. A graph pads with zeros, so that N is fixed."""
    count = scores.shape[1]
    if not torch.compiler.is_exporting():
        ranked, rows = scores.sort(dim=1, descending=True, stable=True)
        return ranked[:, :_MOST_VOTERS], rows[:, :_MOST_VOTERS]
    ranked, rows = functional.pad(scores, (0, _MOST_VOTERS)).sort(dim=1, descending=True, stable=True)
    places = torch.arange(_MOST_VOTERS)
    return ranked.index_select(1, places), rows.where(rows < count, 0).index_select(1, places)


def _is_first_in_its_cell(positions: Tensor) -> Tensor:
    """`[B, N]` bool, from `positions: [B, N, 2]` in cells. It spares NMS the many votes that nearly coincide."""
    cells = positions.nan_to_num().clamp(-_KEY_RANGE // 2, _KEY_RANGE // 2 - 1).floor().long() + _KEY_RANGE // 2
    frames = torch.arange(len(cells), device=cells.device)[:, None]
    keys, order = ((frames * _KEY_RANGE + cells[..., 0]) * _KEY_RANGE + cells[..., 1]).flatten().sort(stable=True)
    return torch.zeros_like(keys).scatter(0, order, opens_run(keys).long()).view_as(cells[..., 0]) > 0
