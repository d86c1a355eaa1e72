"""The steps of DATA_PROCESSOR, which run in training and in evaluation."""

from typing import Literal

import numpy as np
import torch
from numpy.random import Generator
from pydantic import PositiveFloat, PositiveInt

from pcdet.config import settings as config
from pcdet.datasets.scene import Scene, within
from pcdet.datasets.transforms.steps import Step, StepContext, register_processor
from pcdet.errors import ConfigError
from pcdet.ops import VoxelGrid, voxelize
from pcdet.structures.boxes import Rows

MAX_CELLS = 1 << 20  # along one axis
MAX_COLUMNS = 1 << 26  # cells along x, times those along y
_GOLDEN_MULTIPLIER = 2_654_435_761  # 2^32 over the golden ratio
_FAR = 40  # metres from the sensor


class SwitchPerModeSettings(config.LowerCaseSettings):
    """A switch with one position for training and one for evaluation."""

    train: bool
    """Whether it is on in training."""
    test: bool
    """Whether it is on in evaluation and inference."""

    def for_mode(self, training: bool) -> bool:
        """The position that applies."""
        if training:
            return self.train
        return self.test


class CountPerModeSettings(config.LowerCaseSettings):
    """A count with one value for training and one for evaluation."""

    train: PositiveInt
    """The count in training."""
    test: PositiveInt
    """The count in evaluation and inference."""

    def for_mode(self, training: bool) -> int:
        """The value that applies."""
        if training:
            return self.train
        return self.test


@register_processor("mask_points_and_boxes_outside_range")
class RangeMask(Step):
    """Keeps the points within the range in x and y, and in training the boxes whose centre is within it."""

    class Settings(config.Settings):
        """The keys of `mask_points_and_boxes_outside_range`."""

        inert_keys = ("STRICT_MASK",)

        remove_outside_boxes: bool = True
        """Whether training drops the boxes whose centre is outside POINT_CLOUD_RANGE."""
        use_center_to_filter: Literal[True] = True
        """A box is judged by its centre. Judging it by its corners is not implemented."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        point_range = self.context.data.point_cloud_range
        if self.context.training and self.settings.remove_outside_boxes:
            scene = scene.keep_boxes(within(scene.boxes, point_range))
        return scene.keep_points(within(scene.points, point_range, axes=2))


@register_processor("shuffle_points")
class Shuffle(Step):
    """Shuffles the points. The caps on voxels and on their points keep the first, and so then sample at random."""

    class Settings(config.Settings):
        """The keys of `shuffle_points`."""

        shuffle_enabled: SwitchPerModeSettings = SwitchPerModeSettings(train=True, test=False)
        """Whether to shuffle in training, and whether in evaluation."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        if not self.settings.shuffle_enabled.for_mode(self.context.training):
            return scene
        if self.context.training:
            return scene.take_points(rng.permutation(len(scene.points)))
        return scene.take_points(np.argsort(scattering_keys(np.arange(len(scene.points), dtype=np.int64))))


def scattering_keys(positions: Rows) -> Rows:
    """Distinct keys that sort int64 positions into a fixed, even mix, which an exported model can repeat."""
    return positions * _GOLDEN_MULTIPLIER % (1 << 32)


class SampleSizeSettings(config.LowerCaseSettings):
    """A number of points for training and one for evaluation. With -1 the scan stays as it is."""

    train: PositiveInt | Literal[-1]
    """The number in training."""
    test: PositiveInt | Literal[-1]
    """The number in evaluation and inference."""


@register_processor("sample_points")
class PointSampling(Step):
    """Gives every scan the same number of points, in random order, for a model whose cost follows the points.

    Far objects have few points, so those are kept first. A scan with too few repeats some, and an empty one stays so.
    """

    class Settings(config.Settings):
        """The keys of `sample_points`."""

        num_points: SampleSizeSettings
        """How many points a scan gets."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        sizes = self.settings.num_points
        count = sizes.train if self.context.training else sizes.test
        if count == -1 or len(scene.points) == 0:
            return scene
        rows = rng.permutation(len(scene.points))
        is_near = np.linalg.norm(scene.points[rows, :3], axis=1) < _FAR
        if (~is_near).sum() < count < len(rows):
            rows = rows[np.argsort(is_near, kind="stable")]
        return scene.take_points(rng.permutation(np.resize(rows, count)))


@register_processor("transform_points_to_voxels_placeholder")
class Grid(Step):
    """Only fixes the voxel grid, for an encoder that groups the points itself."""

    class Settings(config.Settings):
        """The keys of `transform_points_to_voxels_placeholder`."""

        voxel_size: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
        """A voxel's size along x, y and z, in metres."""

    def __init__(self, settings: Settings, context: StepContext) -> None:
        super().__init__(settings, context)
        self.grid = VoxelGrid(context.data.point_cloud_range, settings.voxel_size)
        _check_grid(self.grid)

    @property
    def caps(self) -> tuple[int, int] | None:
        """The most points in a voxel, and voxels in a frame. None if this step makes no voxels."""
        return None

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        return scene


@register_processor("transform_points_to_voxels")
class Voxelization(Grid):
    """Groups the points into voxels, with a cap on the points in each and on their number."""

    class Settings(Grid.Settings):
        """The keys of `transform_points_to_voxels`."""

        inert_keys = ("DOUBLE_FLIP",)  # the head's key of this name decides, and the detector makes the copies

        max_points_per_voxel: PositiveInt
        """The most points that a voxel keeps. It keeps the first."""
        max_number_of_voxels: CountPerModeSettings
        """The most voxels in a frame, in training and in evaluation. Points that would open another are left out."""

    @property
    def caps(self) -> tuple[int, int]:
        """The most points in a voxel, and voxels in a frame."""
        max_voxels = self.settings.max_number_of_voxels.for_mode(self.context.training)
        return self.settings.max_points_per_voxel, max_voxels

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        max_points, max_voxels = self.caps
        voxels = voxelize(torch.from_numpy(scene.points), self.grid, max_points, max_voxels)
        return scene.replace(voxels=voxels)


def _check_grid(grid: VoxelGrid) -> None:
    """Refuse a grid that has no cell, or far too many. That is usually a mistake in the units."""
    for extent, size in zip(grid.extent, grid.voxel_size, strict=True):
        if not 0.5 < extent / size <= MAX_CELLS:
            raise ConfigError(
                f"VOXEL_SIZE {list(grid.voxel_size)} must give 1 to {MAX_CELLS:,} cells along each axis",
                fix="give it and POINT_CLOUD_RANGE in metres",
            )
    columns = grid.cells[0] * grid.cells[1]
    if columns > MAX_COLUMNS:
        raise ConfigError(
            f"seen from above the grid has {columns:,} cells, and the limit is {MAX_COLUMNS:,}",
            fix="use a larger VOXEL_SIZE, or a smaller POINT_CLOUD_RANGE",
        )
