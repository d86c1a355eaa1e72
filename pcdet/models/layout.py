"""The shapes that pass from one component of a detector to the next, known before any data is read."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pcdet.errors import ConfigError
from pcdet.ops import VoxelGrid

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class ImageFormat(NamedTuple):
    """The camera images of a batch.

    Attributes:
        size: Their height and width in pixels.
        mean: What a backbone subtracts from red, green and blue, once they run from 0 to 1.
        std: What it then divides them by.
    """

    size: tuple[int, int]
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD


class Stage(NamedTuple):
    """The output of one stage of a sparse backbone, or one level of an image's features.

    Attributes:
        channels: The width of its features.
        stride: Voxels of the input grid, or pixels of the image, for each of its cells along every axis.
    """

    channels: int
    stride: int


@dataclass(frozen=True)
class Layout:
    """The shape of the features between two components.

    The data pipeline makes the first layout. Each component is built from the layout of the slot before it, and passes
    on a copy with what it changed. So a config states no width twice, and shapes are checked before any data is read.

    Attributes:
        class_names: The classes to detect. Label 1 is the first.
        grid: The range and the voxel size, in metres in the LiDAR frame. If the data has no voxel step, this is one
            cell that covers the range.
        channels: The width of the features.
        stride: Voxels for each cell of the features, along x and y.
        multiple: The grid's cells along x and y must be a multiple of this.
        scattered: A promise that the cells of zeros in `spatial_features` are empty ones, which depend on no weight. A
            CPU then skips them. It ends at the next component, unless that one renews it: a component that leaves the
            map alone passes on `layout.replace(scattered=layout.scattered)`.
        depth_for: For sparse features, their depth in cells as a function of the grid's. None means the grid's depth.
        depths: The grid depths that the network accepts, in cells. None means any.
        depth_advice: What a user can change instead of the grid's depth, for the error message.
        voxel_caps: The most points in a voxel, and the most voxels in a frame. None if a batch has only points.
        point_channels: The columns of the scan, x, y and z included. The detector fills this in.
        stages: The sparse backbone's stages, by their keys in `multi_scale_3d_features`.
        keypoint_channels: The width of `point_features` before their fusion, and after it.
        point_key: The batch's key for the points that carry those: `keypoints` if every frame has equally many, and
            otherwise `point_coords`.
        extra_keys: Keys that every batch brings besides pcdet's own, and that a component may therefore need.
        images: The size and the normalisation of the camera images. None if a batch has none.
        image_levels: The maps that the latest image component gives, from fine to coarse.
        lifted_channels: The columns of `lifted_points` after the frame. It is 0 if a batch has none.
    """

    class_names: tuple[str, ...]
    grid: VoxelGrid
    channels: int
    stride: int = 1
    multiple: int = 1
    scattered: bool = False
    depth_for: Callable[[int], int] | None = None
    depths: tuple[int, ...] | None = None
    depth_advice: str = ""
    voxel_caps: tuple[int, int] | None = None
    point_channels: int = 0
    stages: Mapping[str, Stage] = field(default_factory=dict)
    keypoint_channels: tuple[int, int] | None = None
    extra_keys: tuple[str, ...] = ()
    point_key: Literal["keypoints", "point_coords"] = "keypoints"
    images: ImageFormat | None = None
    image_levels: tuple[Stage, ...] = ()
    lifted_channels: int = 0
    # Only `handed_on` sets these two.
    _by_key: Mapping[str, "Layout"] = field(default_factory=dict, repr=False, compare=False)
    _scattered_is_inherited: bool = field(default=False, repr=False, compare=False)

    @property
    def map_size(self) -> tuple[int, int]:
        """The cells along x and y at this stride."""
        nx, ny, _ = self.grid.cells
        return max(1, nx // self.stride), max(1, ny // self.stride)

    @property
    def depth(self) -> int:
        """The cells of sparse features along z."""
        _, _, nz = self.grid.cells
        return self.depth_for(nz) if self.depth_for else nz

    def replace(self, **changes: Any) -> "Layout":
        """Copy the layout.

        Args:
            **changes: New values, by the names of the attributes.

        Returns:
            The changed copy.
        """
        if "scattered" in changes:
            changes["_scattered_is_inherited"] = False
        return dataclasses.replace(self, **changes)

    def of(self, key: str) -> "Layout":
        """Look up the layout of an earlier component's output, as a component that joins two branches must.

        Args:
            key: A key of the batch, such as `spatial_features`.

        Returns:
            The layout of the last component before this one, in the order of the slots, that gives `key`. It makes no
            promise such as `scattered`, since other components may have come between.

        Raises:
            ConfigError: If no earlier slot gives the key.
        """
        if key not in self._by_key:
            problem = f"MODEL: a component is built from the shape of {key}, which no earlier slot gives"
            fix = f"add the component that gives it, in an earlier slot; those give {list(self._by_key)}"
            raise ConfigError(problem, fix=fix)
        return self._by_key[key].replace(_by_key=self._by_key)

    def stage(self, name: str, where: str) -> Stage:
        """Look up a stage of the sparse backbone.

        Args:
            name: The stage's key, such as `x_conv3`.
            where: The config key that names it, for the error message.

        Returns:
            Its width and stride.

        Raises:
            ConfigError: If the backbone has no such stage.
        """
        if name not in self.stages:
            raise ConfigError(f"{where}: the backbone has no stage {name}", fix=f"use some of {list(self.stages)}")
        return self.stages[name]

    def needed_keypoints(self, head: str) -> tuple[int, int]:
        """Look up the widths of the keypoints' features, for a head that cannot do without them.

        Args:
            head: The head's name, for the error message.

        Returns:
            The width before the features' fusion, and after it.

        Raises:
            ConfigError: If the model has no keypoints.
        """
        if self.keypoint_channels is None:
            fix = "add a MODEL.PFE named VoxelSetAbstraction, or use a BACKBONE_3D such as UNetV2 or PointNet2MSG"
            raise ConfigError(f"{head} needs keypoints", fix=fix)
        return self.keypoint_channels

    def needed_images(self, component: str) -> ImageFormat:
        """Look up the format of the camera images, for a component that cannot do without them.

        Args:
            component: The component's name, for the error message.

        Returns:
            Their size and normalisation.

        Raises:
            ConfigError: If the data has no images.
        """
        if self.images is None:
            raise ConfigError(f"{component} needs camera images", fix="add a DATA_CONFIG.CAMERA_CONFIG")
        return self.images

    def needing_voxels(self, encoder: str) -> "Layout":
        """Check that a batch has voxels, and not only points.

        Args:
            encoder: The name of the component that reads them, for the error message.

        Returns:
            This layout.

        Raises:
            ConfigError: If the data is not voxelised.
        """
        if not self.voxel_caps:
            fix = "use transform_points_to_voxels in DATA_PROCESSOR, not its placeholder"
            raise ConfigError(f"{encoder} needs voxels, but the data has none", fix=fix)
        return self

    def needing_grid(self, component: str) -> "Layout":
        """Check that the config states a voxel size, for a component that works on cells but reads no voxels.

        Args:
            component: The component's name, for the error message.

        Returns:
            This layout.

        Raises:
            ConfigError: If the data has no voxel step, so that the whole range is one cell.
        """
        if not self.voxel_caps and self.grid.cells == (1, 1, 1):
            problem = f"{component} needs a grid of cells, but the data has no voxel step"
            fix = "add transform_points_to_voxels or its placeholder to DATA_PROCESSOR, with a VOXEL_SIZE"
            raise ConfigError(problem, fix=fix)
        return self


def handed_on(received: Layout, output: Layout, gives: tuple[str, ...]) -> Layout:
    """Make the layout that the next component is built from.

    Args:
        received: The layout that a component was built from.
        output: The layout that it passes on.
        gives: The keys that it adds to the batch.

    Returns:
        `output`, without the promises that the component merely inherited, and with its keys known to `Layout.of`.
    """
    scattered = output.scattered and not output._scattered_is_inherited
    shape = dataclasses.replace(output, scattered=False, _scattered_is_inherited=False, _by_key={})
    by_key = {**received._by_key, **dict.fromkeys(gives, shape)}
    return dataclasses.replace(output, scattered=scattered, _scattered_is_inherited=scattered, _by_key=by_key)
