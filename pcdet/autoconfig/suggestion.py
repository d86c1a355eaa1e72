"""Chooses a grid, a network, augmentations and a schedule that suit some data."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from pcdet.autoconfig.data_facts import DataFacts
from pcdet.checks.anchor_fit import best_overlaps, fitting_anchor
from pcdet.datasets.scene import within
from pcdet.models import Layout
from pcdet.models.targets.anchors import AnchorSettings
from pcdet.ops import VoxelGrid, voxelize
from pcdet.structures.geometry import Array, rotate_xy

Block = dict[str, Any]
_FEW_LABELS = 200  # too few to show where objects can be


class _Budget(NamedTuple):
    """What keeps a step's time the same for a room and for a harbour."""

    columns: int  # cells seen from above
    voxels: int  # occupied, in a usual frame
    cells_per_width: int  # of the narrowest common class: finer than this gains little
    depth: int  # cells along z
    multiple: int  # of cells along x and y, for the network
    stride: int  # of the head's map


_BUDGETS = {
    ("small", "voxels"): _Budget(640**2, 14_000, 8, 24, 16, 4),
    ("base", "voxels"): _Budget(1536**2, 80_000, 16, 40, 16, 8),
    ("small", "pillars"): _Budget(256**2, 8_000, 4, 1, 8, 2),
    ("base", "pillars"): _Budget(512**2, 30_000, 6, 1, 8, 2),
}
# Frames that a run shows the model in all, the most epochs, and the batch size.
_SCHEDULES = {"small": (3600, 150, 2), "base": (300_000, 160, 4)}


@dataclass(frozen=True)
class Suggestion:
    grid: VoxelGrid
    processor: Block  # the step that fixes the grid
    augmentations: list[Block]
    model: dict[str, Block]  # by slot
    evaluation: Block
    epochs: int
    batch_size: int


def suggest(facts: DataFacts, size: str, head: str, encoder: str) -> Suggestion:
    budget, (low, high) = _BUDGETS[size, encoder], _extent(facts)
    sizes = {
        name: np.median(own[:, 3:6], axis=0)
        for name in facts.class_counts
        if len(own := facts.boxes[facts.names == name])
    }
    common = [own for name, own in sizes.items() if np.mean(facts.names == name) >= 0.05] or list(sizes.values())
    narrowest = min(own[:2].min() for own in common)
    cell = max(narrowest / budget.cells_per_width, math.sqrt(np.prod((high - low)[:2]) / budget.columns))
    while np.median(counts := _voxel_counts(facts, grid := _grid(low, high, cell, budget))) > budget.voxels:
        cell *= 1.15

    cap = int(_rounded_up(1.3 * max(counts) + budget.voxels / 2))  # with room for pasted objects
    processor: Block = {"NAME": "transform_points_to_voxels", "VOXEL_SIZE": list(grid.voxel_size)}
    processor |= {
        "MAX_POINTS_PER_VOXEL": 5 if encoder == "voxels" else 16,
        "MAX_NUMBER_OF_VOXELS": {"train": cap, "test": 2 * cap},
    }
    model = _backbones(size, encoder) | _head(
        facts, head, size, Layout(tuple(facts.class_counts), grid, 1, budget.stride)
    )
    shown, most_epochs, batch_size = _SCHEDULES[size]
    reach = float(np.quantile(np.linalg.norm(facts.boxes[:, :2], axis=1), 0.95))
    evaluation = {
        "DISTANCE": {name: float(f"{own[:2].mean() / 2:.1g}") for name, own in sizes.items()},
        "RANGE_BANDS": [(band := float(f"{reach / 3:.1g}")), 2 * band],
    }
    epochs = int(np.clip(round(shown / facts.training_frames), 1, most_epochs))
    return Suggestion(grid, processor, _augmentations(facts, grid, sizes), model, evaluation, epochs, batch_size)


def _extent(facts: DataFacts) -> Array:
    """`[2, 3]`: where objects are. An axis on which they lie on both sides of the origin becomes symmetric."""
    boxes, height = facts.boxes, np.median(facts.boxes[:, 5])
    reach = np.column_stack([np.full((len(boxes), 2), np.median(boxes[:, 3:5].max(1))), boxes[:, 5] / 2])
    low = np.quantile(boxes[:, :3] - reach, 0.004, axis=0, method="lower")
    high = np.quantile(boxes[:, :3] + reach, 0.996, axis=0, method="higher")
    if len(boxes) < _FEW_LABELS:
        seen = np.quantile(
            np.concatenate([own[:: 1 + len(own) // 5000, :2] for own in facts.clouds]), [0.02, 0.98], axis=0
        )
        low[:2], high[:2] = np.minimum(low[:2], seen[0]), np.maximum(high[:2], seen[1])
    low[2], high[2] = low[2] - height / 4, high[2] + height / 4
    for axis in (0, 1):
        if min(-low[axis], high[axis]) > (furthest := max(-low[axis], high[axis])) / 3:
            low[axis], high[axis] = -furthest, furthest
    return np.array([low, high])


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit - 1e-9) * unit:.2g}")


def _grid(low: Array, high: Array, cell: float, budget: _Budget) -> VoxelGrid:
    size = np.array([_rounded_up(cell)] * 2 + [_rounded_up((high[2] - low[2]) / budget.depth)])
    cells = np.append(np.ceil((high - low)[:2] / size[:2] / budget.multiple) * budget.multiple, budget.depth)
    digits = 1 - math.floor(math.log10(size.min()))
    start = ((low + high - cells * size) / 2).round(digits)
    return VoxelGrid(tuple(np.append(start, start + cells * size).round(digits).tolist()), tuple(size.tolist()))


def _voxel_counts(facts: DataFacts, grid: VoxelGrid) -> list[int]:
    return [len(voxelize(torch.from_numpy(own), grid, 1, max(1, len(own))).counts) for own in facts.clouds]


def _augmentations(facts: DataFacts, grid: VoxelGrid, sizes: dict[str, Array]) -> list[Block]:
    """Pasted objects take a few per cent of the ground. Flips and turns keep most objects in the range."""
    ground, bounds = grid.extent[0] * grid.extent[1], grid.point_range
    room = {name: 0.06 * ground / len(sizes) / own[:2].prod() for name, own in sizes.items()}
    pasted = {name: int(np.clip(min(room[name], facts.class_counts[name] / 10), 1, 15)) for name in sizes}
    steps: list[Block] = [{"NAME": "gt_sampling", "SAMPLE_GROUPS": pasted, "PREPARE": {"filter_by_min_points": 5}}]
    if flips := [name for name, axis in (("x", 1), ("y", 0)) if bounds[axis] == -bounds[axis + 3]]:
        steps.append({"NAME": "random_world_flip", "ALONG_AXIS_LIST": flips})
    for angle in (0.785, 0.4, 0.2, 0.1, 0.05):
        if min(within(rotate_xy(facts.boxes[:, :2], turn), bounds, axes=2).mean() for turn in (-angle, angle)) >= 0.85:
            steps.append({"NAME": "random_world_rotation", "WORLD_ROT_ANGLE": angle})
            break
    return [*steps, {"NAME": "random_world_scaling", "WORLD_SCALE_RANGE": [0.95, 1.05]}]


def _backbones(size: str, encoder: str) -> dict[str, Block]:
    slots: dict[str, Block]
    if encoder == "pillars":
        slots = {"VFE": {"NAME": "PillarVFE", "NUM_FILTERS": [32 if size == "small" else 64]}}
        slots["MAP_TO_BEV"] = {"NAME": "PointPillarScatter"}
        small, base = ([32, 64, 96], [1, 2, 2], [32] * 3), ([64, 128, 256], [3, 5, 5], [128] * 3)
        strides = [2, 2, 2], [1, 2, 4]
    else:
        narrow = {"NAME": "VoxelBackBone8x", "NUM_FILTERS": [16, 32, 32, 48], "OUT_CHANNELS": 64}
        slots = {
            "VFE": {"NAME": "MeanVFE"},
            "BACKBONE_3D": narrow if size == "small" else {"NAME": "VoxelResBackBone8x"},
        }
        slots["MAP_TO_BEV"] = {"NAME": "HeightCompression"}
        small, base = ([64, 96], [2, 1], [24, 24]), ([128, 256], [5, 5], [256, 256])
        strides = [1, 2], [2, 4] if size == "small" else [1, 2]
    keys = "NUM_FILTERS", "LAYER_NUMS", "NUM_UPSAMPLE_FILTERS", "LAYER_STRIDES", "UPSAMPLE_STRIDES"
    values = (*(small if size == "small" else base), *strides)
    return slots | {"BACKBONE_2D": {"NAME": "BaseBEVBackbone", **dict(zip(keys, values, strict=True))}}


def _head(facts: DataFacts, head: str, size: str, layout: Layout) -> dict[str, Block]:
    selection = {"SCORE_THRESH": 0.1, "NMS_CONFIG": {"NMS_THRESH": 0.1}}
    if head == "center":
        width = 24 if size == "small" else 64
        return {"DENSE_HEAD": {"NAME": "CenterHead", "SHARED_CONV_CHANNEL": width, "POST_PROCESSING": selection}}
    anchors = [_anchor(facts, name, layout) for name in facts.class_counts]
    block = {"NAME": "AnchorHeadSingle", "USE_DIRECTION_CLASSIFIER": True, "ANCHOR_GENERATOR_CONFIG": anchors}
    return {"DENSE_HEAD": block, "POST_PROCESSING": selection}


def _anchor(facts: DataFacts, name: str, layout: Layout) -> Block:
    """The thresholds drop for a class that is small beside the anchors' spacing."""
    boxes = own if len(own := facts.boxes[facts.names == name]) else facts.boxes
    block: Block = {"class_name": name, **fitting_anchor(boxes), "align_center": True}
    trial = AnchorSettings(**block, matched_threshold=1, unmatched_threshold=0)
    matched = round(float(np.clip(np.quantile(best_overlaps(boxes, trial, layout), 0.3), 0.05, 0.6)), 2)
    return block | {"matched_threshold": matched, "unmatched_threshold": round(0.75 * matched, 2)}
