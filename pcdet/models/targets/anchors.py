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
from pcdet.models.layout import Layout
from pcdet.models.postprocess.settings import Fraction
from pcdet.ops.anchors import MATCH_ANCHORS
from pcdet.ops.reference.anchors import LEAST_UNION
from pcdet.structures.geometry import wrap_angle

_WHERE = "MODEL.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG"


class AnchorSettings(LowerCaseSettings):
    """One class's anchors. Every cell of the map has one for each combination of height, size and rotation."""

    class_name: str
    """The class that these anchors learn, one of `CLASS_NAMES`."""
    anchor_sizes: tuple[tuple[PositiveFloat, PositiveFloat, PositiveFloat], ...] = Field(min_length=1)
    """Each size is a length, a width and a height, in metres."""
    anchor_rotations: tuple[float, ...] = Field(default=(0, 1.57), min_length=1)
    """The anchors' headings, in radians."""
    anchor_bottom_heights: tuple[float, ...] = Field(min_length=1)
    """The z of the anchors' undersides in the LiDAR frame, in metres."""
    align_center: bool = False
    """Whether anchors stand at the cells' centres. Otherwise they are spread from one end of the range to the other."""
    feature_map_stride: PositiveInt | None = None
    """The voxels in a cell of the map, along x and y. It is worked out if absent, and checked if present."""
    matched_threshold: Fraction = Field(gt=0)
    """An anchor is positive if its bird's-eye IoU with a label of its class is at least this."""
    unmatched_threshold: Fraction
    """An anchor is background if its best IoU is below this. Between the two thresholds it has no loss."""

    @model_validator(mode="after")
    def _ordered_thresholds(self) -> "AnchorSettings":
        if self.unmatched_threshold > self.matched_threshold:
            raise ValueError("unmatched_threshold cannot be above matched_threshold")
        return self


class Matches(NamedTuple):
    """What each anchor should predict.

    Attributes:
        labels: `[B, anchors]` int64: the class counted from 1, `BACKGROUND` or `IGNORED`.
        boxes: `[B, anchors, 7 or 9]`: the box to regress to. It has a meaning only where the label is a class.
    """

    labels: Tensor
    boxes: Tensor


class Anchors(nn.Module):
    """All anchors, ordered from slowest to fastest by y, x, class, height, size and rotation.

    Args:
        settings: The anchors of each class.
        layout: The map that the head reads.

    Attributes:
        per_cell: The anchors in each cell, of all classes together.
    """

    def __init__(self, settings: Sequence[AnchorSettings], layout: Layout) -> None:
        super().__init__()
        _check_classes_and_strides(settings, layout)
        self.groups = nn.ModuleList(_ClassAnchors(entry, layout) for entry in settings)
        self.per_cell = self.per_cell_of(layout.class_names)

    def per_cell_of(self, class_names: Sequence[str]) -> int:
        """The anchors in each cell that belong to these classes."""
        return sum(group.boxes.shape[2] for group in self._groups() if group.settings.class_name in class_names)

    def boxes(self) -> Tensor:
        """`[anchors, 7]`, in the LiDAR frame."""
        return torch.cat([group.boxes for group in self._groups()], dim=2).flatten(0, 2)

    @torch.no_grad()
    def match(self, gt_boxes: Tensor) -> Matches:
        """Match the anchors with the labels of their class, for all frames at once and with no host read.

        Args:
            gt_boxes: `[B, M, 8 or 10]`, with M at least 1.

        Returns:
            Each anchor's class and box.
        """
        bounds = torch.cat(_upright_bounds(gt_boxes), dim=2)
        bounds = bounds.where(bounds.isfinite().all(2, keepdim=True), 0)  # a broken label overlaps nothing
        classes = gt_boxes[..., -1].long()

        labels_by_class = []
        rows_by_class = []
        for group in self._groups():
            class_labels, class_rows = group.match(bounds, classes)
            labels_by_class.append(class_labels)
            rows_by_class.append(class_rows)
        labels = torch.cat(labels_by_class, dim=3).flatten(1)
        rows = torch.cat(rows_by_class, dim=3).flatten(1)

        box_columns = gt_boxes.shape[2] - 1
        return Matches(labels, gt_boxes.gather(1, rows[..., None].expand(-1, -1, box_columns)))

    def _groups(self) -> list["_ClassAnchors"]:
        return [group for group in self.groups if isinstance(group, _ClassAnchors)]


class _ClassAnchors(nn.Module):
    """The anchors of one entry in the config. They are buffers, so they follow the model to its device."""

    boxes: Tensor  # [y, x, anchors per cell, 7]
    x_spans: Tensor  # [x, anchors per cell, 2]: the lowest and highest x
    y_spans: Tensor  # [y, anchors per cell, 2]

    def __init__(self, settings: AnchorSettings, layout: Layout) -> None:
        super().__init__()
        self.settings = settings
        self.label = layout.class_names.index(settings.class_name) + 1
        x = _anchor_positions(layout, 0, settings.align_center)
        y = _anchor_positions(layout, 1, settings.align_center)
        boxes = _cell_anchors(settings).repeat(len(y), len(x), 1, 1)
        boxes[..., 0] = x[:, None]
        boxes[..., 1] = y[:, None, None]
        self.register_buffer("boxes", boxes, persistent=False)

        spans = torch.stack(_upright_bounds(boxes), dim=-1)
        self.register_buffer("x_spans", spans[0, :, :, 0].clone(), persistent=False)
        self.register_buffer("y_spans", spans[:, 0, :, 1].clone(), persistent=False)

    def match(self, bounds: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Each anchor's label and best row of `bounds: [B, M, 4]`, both `[B, y, x, anchors per cell]`."""
        thresholds = (self.settings.matched_threshold, self.settings.unmatched_threshold)
        return MATCH_ANCHORS(self.x_spans, self.y_spans, bounds, classes, self.label, *thresholds)


def nearest_anchors(xy: Tensor, settings: AnchorSettings, layout: Layout) -> Tensor:
    """`[N, anchors per cell, 7]`: the anchors of the cell that is nearest to each of `xy: [N, 2]`, in metres."""
    anchors = _cell_anchors(settings).repeat(len(xy), 1, 1)
    for axis in (0, 1):
        positions = _anchor_positions(layout, axis, settings.align_center)
        midpoints = (positions[1:] + positions[:-1]) / 2
        nearest = torch.bucketize(xy[:, axis].contiguous(), midpoints)
        anchors[..., axis] = positions[nearest, None]
    return anchors


def upright_iou(a: Tensor, b: Tensor) -> Tensor:
    """The bird's-eye IoU of boxes `[..., 7]` that broadcast, with each turned to the nearest axis."""
    low_a, high_a = _upright_bounds(a)
    low_b, high_b = _upright_bounds(b)
    intersection = (high_a.minimum(high_b) - low_a.maximum(low_b)).clamp(min=0).prod(-1)
    union = (high_a - low_a).prod(-1) + (high_b - low_b).prod(-1) - intersection
    return intersection / union.clamp(min=LEAST_UNION)


def _cell_anchors(settings: AnchorSettings) -> Tensor:
    """`[anchors per cell, 7]`, at x = y = 0."""
    kinds = itertools.product(settings.anchor_bottom_heights, settings.anchor_sizes, settings.anchor_rotations)
    return torch.tensor([[0, 0, bottom + size[2] / 2, *size, heading] for bottom, size, heading in kinds])


def _anchor_positions(layout: Layout, axis: int, align_center: bool) -> Tensor:
    """Where the anchors stand along x or y, in metres."""
    low, high = torch.tensor(layout.grid.point_range[axis::3], dtype=torch.float32)
    extent = (high - low).double()
    count = layout.map_size[axis]
    steps = torch.arange(count, dtype=torch.float64)
    if align_center:
        offsets = (steps + 0.5) * (extent / count)
    else:
        offsets = steps * (extent / max(1, count - 1))
    return (low + offsets).float()


def _upright_bounds(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and highest x and y of each box, once it is turned to the nearest axis."""
    lies_along_x = wrap_angle(boxes[..., 6:7], 0.5, math.pi).abs() < math.pi / 4
    footprint = boxes[..., 3:5]
    half = footprint.where(lies_along_x, footprint.flip(-1)) / 2
    return boxes[..., :2] - half, boxes[..., :2] + half


def _check_classes_and_strides(settings: Sequence[AnchorSettings], layout: Layout) -> None:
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
