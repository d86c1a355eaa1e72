"""The anchors of a bird's-eye map, and their matching with labels."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from pcdet.config.settings import LowerCaseSettings
from pcdet.errors import ConfigError
from pcdet.models.component import Layout
from pcdet.models.postprocess.selection import Fraction
from pcdet.models.targets.losses import worth_computing
from pcdet.structures.geometry import wrap_angle

IGNORED = -1
_WHERE = "MODEL.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG"


class AnchorSettings(LowerCaseSettings):
    class_name: str
    anchor_sizes: tuple[tuple[PositiveFloat, PositiveFloat, PositiveFloat], ...] = Field(min_length=1)
    anchor_rotations: tuple[float, ...] = Field(default=(0, 1.57), min_length=1)
    anchor_bottom_heights: tuple[float, ...] = Field(min_length=1)
    align_center: bool = False
    feature_map_stride: PositiveInt | None = None  # worked out if absent, and checked if present
    matched_threshold: Fraction = Field(gt=0)
    unmatched_threshold: Fraction

    @model_validator(mode="after")
    def _ordered_thresholds(self) -> "AnchorSettings":
        if self.unmatched_threshold > self.matched_threshold:
            raise ValueError("unmatched_threshold cannot be above matched_threshold")
        return self


class Matches(NamedTuple):
    labels: Tensor  # [B, anchors] int64: the class from 1, 0 for background, or IGNORED
    boxes: Tensor  # [B, anchors, 7 or 9]: the label to regress to, meaningful where the class is positive


class Anchors(nn.Module):
    """All anchors, ordered from slowest to fastest by y, x, class, height, size and rotation."""

    def __init__(self, settings: Sequence[AnchorSettings], layout: Layout) -> None:
        super().__init__()
        _check(settings, layout)
        self.groups = nn.ModuleList(_ClassAnchors(entry, layout) for entry in settings)
        self.per_cell = self.per_cell_of(layout.class_names)

    def per_cell_of(self, class_names: Sequence[str]) -> int:
        return sum(group.boxes.shape[2] for group in self._groups() if group.settings.class_name in class_names)

    def _groups(self) -> list["_ClassAnchors"]:
        return [group for group in self.groups if isinstance(group, _ClassAnchors)]

    def boxes(self) -> Tensor:
        """`[anchors, 7]`."""
        return torch.cat([group.boxes for group in self._groups()], dim=2).flatten(0, 2)

    @torch.no_grad()
    def match(self, gt_boxes: Tensor) -> Matches:
        """`gt_boxes: [B, M, 8 or 10]`, with M at least 1. All frames and boxes at once, with no host read."""
        per_class = [group.match(gt_boxes) for group in self._groups()]
        labels, rows = (torch.cat(parts, dim=3).flatten(1) for parts in zip(*per_class, strict=True))
        return Matches(labels, gt_boxes.gather(1, rows[..., None].expand(-1, -1, gt_boxes.shape[2] - 1)))


class _ClassAnchors(nn.Module):
    boxes: Tensor  # [y, x, anchors per cell, 7]

    def __init__(self, settings: AnchorSettings, layout: Layout) -> None:
        super().__init__()
        self.settings, self.label = settings, layout.class_names.index(settings.class_name) + 1
        x, y = (_centres(layout, axis, settings.align_center) for axis in (0, 1))
        boxes = _cell_anchors(settings).repeat(len(y), len(x), 1, 1)
        boxes[..., 0], boxes[..., 1] = x[:, None], y[:, None, None]
        self.register_buffer("boxes", boxes, persistent=False)

    def match(self, gt_boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Each anchor's label and best row of `gt_boxes`, both `[B, y, x, anchors per cell]`."""
        numbers = torch.arange(gt_boxes.shape[1], device=gt_boxes.device)
        numbers = numbers[worth_computing((gt_boxes[..., -1] == self.label).any(0) | (numbers == 0))]
        gt_boxes, (low, high) = gt_boxes[:, numbers], _upright_bounds(self.boxes)
        gt_low, gt_high = (bound[:, :, None, None] for bound in _upright_bounds(gt_boxes))
        # Upright boxes overlap by a width that depends on x alone, times a height that depends on y alone.
        width = high[0, ..., 0].minimum(gt_high[..., 0]) - low[0, ..., 0].maximum(gt_low[..., 0])
        height = high[:, 0, :, 1].minimum(gt_high[..., 1]) - low[:, 0, :, 1].maximum(gt_low[..., 1])
        own_class = (gt_boxes[..., -1] == self.label)[..., None, None]
        shared = width.clamp(min=0).where(own_class, 0)[:, :, None] * height.clamp(min=0)[:, :, :, None]
        union = ((high - low).prod(-1) + (gt_high - gt_low).prod(-1)[..., None]).sub_(shared)
        iou = shared.div_(union.clamp_(min=1e-6))  # [B, M, y, x, anchors per cell]

        best, rows = iou.max(dim=1)
        best_for_box = iou.amax(dim=(2, 3, 4), keepdim=True)
        forced = (iou == best_for_box.where(best_for_box > 0, -1)).any(1)
        labels = torch.where(best < self.settings.unmatched_threshold, 0, IGNORED)
        return labels.masked_fill(forced | (best >= self.settings.matched_threshold), self.label), numbers[rows]


def nearest_anchors(xy: Tensor, settings: AnchorSettings, layout: Layout) -> Tensor:
    """`[N, anchors per cell, 7]`: those of the cell that is nearest to each of `xy: [N, 2]`."""
    anchors = _cell_anchors(settings).repeat(len(xy), 1, 1)
    for axis in (0, 1):
        centres = _centres(layout, axis, settings.align_center)
        anchors[..., axis] = centres[torch.bucketize(xy[:, axis].contiguous(), (centres[1:] + centres[:-1]) / 2), None]
    return anchors


def upright_iou(a: Tensor, b: Tensor) -> Tensor:
    """Of boxes `[..., 7]` that broadcast, from above, with each turned to the nearest axis."""
    (low, high), (other_low, other_high) = _upright_bounds(a), _upright_bounds(b)
    shared = (high.minimum(other_high) - low.maximum(other_low)).clamp(min=0).prod(-1)
    return shared / ((high - low).prod(-1) + (other_high - other_low).prod(-1) - shared).clamp(min=1e-6)


def _cell_anchors(settings: AnchorSettings) -> Tensor:
    kinds = itertools.product(settings.anchor_bottom_heights, settings.anchor_sizes, settings.anchor_rotations)
    return torch.tensor([[0, 0, bottom + size[2] / 2, *size, turn] for bottom, size, turn in kinds])


def _centres(layout: Layout, axis: int, align_center: bool) -> Tensor:
    """Cell centres, or else evenly from one end of the range to the other."""
    low, high = torch.tensor(layout.grid.point_range[axis::3], dtype=torch.float32)
    count = layout.map_size[axis]
    steps = torch.arange(count, dtype=torch.float64) + (0.5 if align_center else 0)
    return (low + steps * ((high - low).double() / (count if align_center else max(1, count - 1)))).float()


def _upright_bounds(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and highest x and y of each box, once it is turned to the nearest axis."""
    along_x = wrap_angle(boxes[..., 6:7], 0.5, math.pi).abs() < math.pi / 4
    half = boxes[..., 3:5].where(along_x, boxes[..., 3:5].flip(-1)) / 2
    return boxes[..., :2] - half, boxes[..., :2] + half


def _check(settings: Sequence[AnchorSettings], layout: Layout) -> None:
    names = [entry.class_name for entry in settings]
    if set(names) != set(layout.class_names):
        problem = f"{_WHERE} has anchors for {names}, but CLASS_NAMES is {list(layout.class_names)}"
        raise ConfigError(problem, fix="give anchors for each class, and for no other")
    for position, entry in enumerate(settings):
        if entry.feature_map_stride not in (None, layout.stride):
            raise ConfigError(
                f"{_WHERE}.{position}.feature_map_stride is {entry.feature_map_stride}, "
                f"but the network's output has stride {layout.stride}",
                fix=f"set it to {layout.stride} for every class, or remove it",
            )
