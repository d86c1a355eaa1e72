"""Matches one class's anchors with labels, by the IoU of upright rectangles in the bird's-eye view.

The anchors stand on a grid of Y by X cells, with K in each. An anchor's extent along x depends only on its column and
its kind, and that along y only on its row and its kind. So two small tables of *spans* describe them all.
"""

import torch
from torch import Tensor

from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.probe import Arguments, Probe, ProbeInputs
from pcdet.ops.reference import anchors as reference


def _probe_match_anchors(inputs: ProbeInputs) -> Arguments:
    """All is on a lattice, so many overlaps are equal. One frame has no label of the class."""
    half_sizes = torch.tensor([1.0, 0.5, 0.25])[:, None] * torch.tensor([-1, 1])
    x_spans = torch.arange(inputs.rows + 1)[:, None, None] / 2 + half_sizes
    y_spans = torch.arange(3)[:, None, None] / 2 + half_sizes.flip(0)
    low = inputs.points(3 * 7)[:, :2].view(3, 7, 2) * torch.tensor([1 + inputs.rows // 5, 1])
    bounds = torch.cat([low, low + inputs.integers(0, 8, 3, 7, 2) / 4], dim=2)
    classes = inputs.integers(0, 3, 3, 7)
    classes[0, :4] = 2
    classes[1] = 1
    return x_spans, y_spans, bounds, classes, 2, 0.45, 0.15


def _fake_match_anchors(
    x_spans: Tensor, y_spans: Tensor, bounds: Tensor, classes: Tensor, label: int, matched: float, unmatched: float
) -> tuple[Tensor, Tensor]:
    labels = classes.new_empty(classes.shape[0], y_spans.shape[0], *x_spans.shape[:2])
    return labels, torch.empty_like(labels)


# A CPU needs no kernel, since there the reference can leave out the labels of other classes.
MATCH_ANCHORS = Operator(
    reference.match_anchors,
    {"cuda": Implementation("ops_cuda.anchors")},
    Probe(_probe_match_anchors),
    fake=_fake_match_anchors,
)
