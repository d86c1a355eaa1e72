"""The steps of DATA_PROCESSOR."""

from typing import Literal

import torch
from numpy.random import Generator
from pydantic import PositiveFloat, PositiveInt

from pcdet.config import settings as config
from pcdet.datasets.scene import Scene, within
from pcdet.datasets.transforms.steps import Step, StepContext, register_processor
from pcdet.errors import ConfigError
from pcdet.ops import VoxelGrid, voxelize

MAX_CELLS = 1 << 20  # along one axis
MAX_COLUMNS = 1 << 26  # cells along x, times those along y


class SwitchPerMode(config.LowerCaseSettings):
    train: bool
    test: bool


class CountPerMode(config.LowerCaseSettings):
    train: PositiveInt
    test: PositiveInt


@register_processor("mask_points_and_boxes_outside_range")
class RangeMask(Step):
    """Keeps the points within the range in x and y, and in training the boxes whose centre is within it."""

    class Settings(config.Settings):
        remove_outside_boxes: bool = True
        use_center_to_filter: Literal[True] = True

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        bounds = self.context.data.point_cloud_range
        if self.context.training and self.settings.remove_outside_boxes:
            scene = scene.keep_boxes(within(scene.boxes, bounds))
        return scene.keep_points(within(scene.points, bounds, axes=2))


@register_processor("shuffle_points")
class Shuffle(Step):
    """The caps on voxels and on their points keep the first, so a shuffle makes them sample at random."""

    class Settings(config.Settings):
        shuffle_enabled: SwitchPerMode = SwitchPerMode(train=True, test=False)

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        enabled = self.settings.shuffle_enabled
        if not (enabled.train if self.context.training else enabled.test):
            return scene
        return scene.replace(points=scene.points.take(rng.permutation(len(scene.points)), axis=0))


@register_processor("transform_points_to_voxels_placeholder")
class Grid(Step):
    """Only fixes the grid, for an encoder that groups the points itself."""

    class Settings(config.Settings):
        voxel_size: tuple[PositiveFloat, PositiveFloat, PositiveFloat]

    def __init__(self, settings: Settings, context: StepContext) -> None:
        super().__init__(settings, context)
        self.grid = VoxelGrid(context.data.point_cloud_range, settings.voxel_size)
        if not all(
            0.5 < extent / size <= MAX_CELLS for extent, size in zip(self.grid.extent, settings.voxel_size, strict=True)
        ):
            problem = f"VOXEL_SIZE {list(settings.voxel_size)} must give 1 to {MAX_CELLS:,} cells along each axis"
            raise ConfigError(problem, fix="give it and POINT_CLOUD_RANGE in metres")
        if (columns := self.grid.cells[0] * self.grid.cells[1]) > MAX_COLUMNS:
            problem = f"seen from above the grid has {columns:,} cells, and the limit is {MAX_COLUMNS:,}"
            raise ConfigError(problem, fix="use a larger VOXEL_SIZE, or a smaller POINT_CLOUD_RANGE")

    @property
    def caps(self) -> tuple[int, int] | None:
        """The most points in a voxel, and voxels in a frame."""
        return None

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        return scene


@register_processor("transform_points_to_voxels")
class Voxelization(Grid):
    class Settings(Grid.Settings):
        inert_keys = ("DOUBLE_FLIP",)  # the head's key of this name decides, and the detector makes the copies

        max_points_per_voxel: PositiveInt
        max_number_of_voxels: CountPerMode

    @property
    def caps(self) -> tuple[int, int]:
        voxels = self.settings.max_number_of_voxels
        return self.settings.max_points_per_voxel, voxels.train if self.context.training else voxels.test

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        return scene.replace(voxels=voxelize(torch.from_numpy(scene.points), self.grid, *self.caps))
