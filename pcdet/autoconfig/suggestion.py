"""Chooses a grid, a network, augmentations and a schedule that suit some data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pcdet.autoconfig.data_facts import Block, DataFacts
from pcdet.autoconfig.grid import BUDGETS, choose_grid
from pcdet.autoconfig.network import choose_network, voting_network
from pcdet.autoconfig.starter_grid import choose_starter_grid
from pcdet.datasets.scene import within
from pcdet.models import Layout
from pcdet.models.starter import STARTER_NAME
from pcdet.ops import VoxelGrid
from pcdet.structures.geometry import Array, rotate_xy


class _Schedule(NamedTuple):
    total_frames: int  # that a run shows the model, over all its epochs
    max_epochs: int
    batch_size: int


_SCHEDULES = {
    "small": _Schedule(total_frames=3600, max_epochs=150, batch_size=2),
    "base": _Schedule(total_frames=300_000, max_epochs=160, batch_size=4),
}
_FINE_TUNING_VOXELS = 20_000_000  # that a small run of the voting head shows the model, over all its epochs
_FINE_TUNING_FRAMES = (600, 1500)  # the fewest and the most that those may come to
_POINTS_PER_VOXEL = {"voxels": 5, "pillars": 16}
_SAMPLED_GROUND_SHARE = 0.06  # of the range's area, that the objects of ground-truth sampling may cover
_ROTATION_ANGLES = (0.785, 0.4, 0.2, 0.1, 0.05)  # radians, tried in this order
_MIN_KEPT_SHARE = 0.85  # of the objects, that must stay in the range under a rotation


@dataclass(frozen=True)
class Suggestion:
    """The parts of a config that are a matter of choice.

    Attributes:
        grid: The range and the voxel size.
        voxel_step: The entry of DATA_PROCESSOR that fixes the grid.
        augmentations: The entries of AUG_CONFIG_LIST.
        model: The MODEL block, by slot.
        evaluation: The EVALUATION block.
        optimization: The OPTIMIZATION block.
    """

    grid: VoxelGrid
    voxel_step: Block
    augmentations: list[Block]
    model: Block
    evaluation: Block
    optimization: Block


def suggest(facts: DataFacts, size: str, head: str, encoder: str, pretrained: bool) -> Suggestion:
    """Choose how to train on some data.

    Args:
        facts: What the data is like.
        size: `small`, which trains on a CPU in minutes, or `base`.
        head: `vote`, which is the starter model's network and needs voxels, `center` or `anchor`.
        encoder: `voxels` or `pillars`.
        pretrained: Whether the voting head's network starts from the starter model's weights.
    """
    class_sizes = _median_sizes(facts)
    if head == "vote":
        return _fine_tuning(facts, size, class_sizes, pretrained)

    budget = BUDGETS[size, encoder]
    grid, voxel_cap = choose_grid(facts, class_sizes, budget)
    head_layout = Layout(tuple(facts.class_counts), grid, 1, budget.stride)
    return Suggestion(
        grid=grid,
        voxel_step=_voxel_step(grid, encoder, voxel_cap),
        augmentations=_augmentations(facts, grid, class_sizes),
        model=choose_network(facts, size, head, encoder, head_layout),
        evaluation=_evaluation(facts, class_sizes),
        optimization=_optimization(facts, _SCHEDULES[size]),
    )


def _fine_tuning(facts: DataFacts, size: str, class_sizes: Mapping[str, Array], pretrained: bool) -> Suggestion:
    """The recipe of `cfgs/kitti_models/quick_car.yaml`, at the data's scale."""
    grid, usual_voxels = choose_starter_grid(facts, class_sizes)
    schedule = _SCHEDULES[size]
    if size == "small" and pretrained:
        frames = np.clip(_FINE_TUNING_VOXELS / max(usual_voxels, 1), *_FINE_TUNING_FRAMES)
        schedule = schedule._replace(total_frames=int(frames))

    # Shifts move the cells' borders over the objects, which rotation hardly does along z.
    shifts = {"NAME": "random_world_translation", "NOISE_TRANSLATE_STD": 2 * grid.voxel_size[0]}
    start = {"PRETRAINED": STARTER_NAME} if pretrained else {}
    optimizer = {"OPTIMIZER": "muon_onecycle", "LR": 0.003 if pretrained else 0.008, "PCT_START": 0.15}
    return Suggestion(
        grid=grid,
        voxel_step=_voxel_step(grid, "voxels", voxel_cap=max(200_000, 4 * usual_voxels)),
        augmentations=[*_augmentations(facts, grid, class_sizes), shifts],
        model=start | voting_network(test_flips=_flip_axes(facts, grid)[:1]),
        evaluation=_evaluation(facts, class_sizes),
        optimization=_optimization(facts, schedule) | optimizer,
    )


def _voxel_step(grid: VoxelGrid, encoder: str, voxel_cap: int) -> Block:
    return {
        "NAME": "transform_points_to_voxels",
        "VOXEL_SIZE": list(grid.voxel_size),
        "MAX_POINTS_PER_VOXEL": _POINTS_PER_VOXEL[encoder],
        "MAX_NUMBER_OF_VOXELS": {"train": voxel_cap, "test": 2 * voxel_cap},
    }


def _median_sizes(facts: DataFacts) -> dict[str, Array]:
    """The length, width and height of each class that has placed labels."""
    sizes = {}
    for name in facts.class_counts:
        boxes = facts.boxes_of(name)
        if len(boxes):
            sizes[name] = np.median(boxes[:, 3:6], axis=0)
    return sizes


def _augmentations(facts: DataFacts, grid: VoxelGrid, class_sizes: Mapping[str, Array]) -> list[Block]:
    """Ground-truth sampling and scaling, and the flips and the rotation that keep the labels true and in range."""
    sample_groups = _sample_groups(facts, grid, class_sizes)
    steps: list[Block] = [
        {"NAME": "gt_sampling", "SAMPLE_GROUPS": sample_groups, "PREPARE": {"filter_by_min_points": 5}}
    ]
    flip_axes = _flip_axes(facts, grid)
    angle = _rotation_angle(facts, grid)
    if facts.true_flips is not None:
        angle = None
    if flip_axes:
        steps.append({"NAME": "random_world_flip", "ALONG_AXIS_LIST": flip_axes})
    if angle is not None:
        steps.append({"NAME": "random_world_rotation", "WORLD_ROT_ANGLE": angle})
    steps.append({"NAME": "random_world_scaling", "WORLD_SCALE_RANGE": [0.95, 1.05]})
    return steps


def _sample_groups(facts: DataFacts, grid: VoxelGrid, class_sizes: Mapping[str, Array]) -> dict[str, int]:
    """How many objects of each class to sample: what fits in its share of the ground, and a tenth of them at most."""
    ground_area = grid.extent[0] * grid.extent[1]
    area_per_class = _SAMPLED_GROUND_SHARE * ground_area / len(class_sizes)
    groups = {}
    for name, size in class_sizes.items():
        fitting = area_per_class / size[:2].prod()
        available = facts.class_counts[name] / 10
        groups[name] = int(np.clip(min(fitting, available), 1, 15))
    return groups


def _flip_axes(facts: DataFacts, grid: VoxelGrid) -> list[str]:
    """The flips that keep the range and the labels true. A flip along x negates y, and the other way round."""
    min_x, min_y, _, max_x, max_y, _ = grid.point_range
    axes = []
    if min_y == -max_y:
        axes.append("x")
    if min_x == -max_x:
        axes.append("y")
    return [axis for axis in axes if facts.true_flips is None or axis in facts.true_flips]


def _rotation_angle(facts: DataFacts, grid: VoxelGrid) -> float | None:
    """The largest angle that keeps most objects in the range, either way."""
    centres = facts.gt_boxes.boxes[:, :2]
    for angle in _ROTATION_ANGLES:
        kept_clockwise = within(rotate_xy(centres, -angle), grid.point_range, axes=2).mean()
        kept_counter_clockwise = within(rotate_xy(centres, angle), grid.point_range, axes=2).mean()
        if min(kept_clockwise, kept_counter_clockwise) >= _MIN_KEPT_SHARE:
            return angle
    return None


def _evaluation(facts: DataFacts, class_sizes: Mapping[str, Array]) -> Block:
    """Centres match within half an object's size, and the distances at which objects occur are cut in three."""
    distances = {name: _one_digit(size[:2].mean() / 2) for name, size in class_sizes.items()}
    ranges = np.linalg.norm(facts.gt_boxes.boxes[:, :2], axis=1)
    band_width = _one_digit(float(np.quantile(ranges, 0.95)) / 3)
    return {"IOU_BEV": 0.5, "DISTANCE": distances, "RANGE_BANDS": [band_width, 2 * band_width]}


def _optimization(facts: DataFacts, schedule: _Schedule) -> Block:
    """A small data set gets more epochs, so that a run takes about as long whatever the number of frames."""
    epochs = round(schedule.total_frames / facts.num_training_frames)
    return {
        "NUM_EPOCHS": int(np.clip(epochs, 1, schedule.max_epochs)),
        "BATCH_SIZE_PER_GPU": schedule.batch_size,
        "OPTIMIZER": "adam_onecycle",
        "LR": 0.003,
        "WEIGHT_DECAY": 0.01,
        "GRAD_NORM_CLIP": 10,
    }


def _one_digit(value: float) -> float:
    """Round to one significant digit."""
    return float(f"{value:.1g}")
