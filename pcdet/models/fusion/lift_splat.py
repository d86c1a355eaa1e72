"""BEVFusion's view transform. The names of its layers and buffers are the keys of OpenPCDet's checkpoints."""

import math
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, PositiveFloat, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.console import log
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.fusion.frustum import Axis, frustum_cells, make_frustum
from pcdet.models.fusion.projection import nearest_depths
from pcdet.models.layers.blocks import HEAD_NORM, dense_block
from pcdet.models.layout import Layout
from pcdet.ops.splatting import splat

_FEATURE_STRIDE = 8  # pixels; that of `dtransform`
_DEPTH_CHANNELS = 64


def _has_steps(bound: tuple[float, float, float]) -> tuple[float, float, float]:
    if not 1 <= Axis(*bound).cells <= 1 << 13:
        raise ValueError("give the lowest value, the highest, and a step that makes 1 to 8,192 cells of them")
    return bound


Bound = Annotated[tuple[float, float, PositiveFloat], AfterValidator(_has_steps)]


class LiftSplatSettings(config.Settings):
    """The keys of DepthLSSTransform. A bound is the lowest value, the highest, and the step, in metres."""

    out_channel: PositiveInt = 80
    """The width of the features that are lifted."""
    dbound: Bound = (1, 60, 0.5)
    """The depths that each pixel is lifted to."""
    zbound: Bound = (-10, 10, 20)
    """The heights that are kept. Each slice gets channels of its own."""
    downsample: Literal[1, 2] = 2
    """With 2, the features are pooled in cells of half the size of the LiDAR's map, and then convolved down to it."""
    xbound: Bound | None = None
    """The pooling's cells along x. They are worked out if the key is absent, and checked if it is present."""
    ybound: Bound | None = None
    """Likewise along y."""
    image_size: tuple[PositiveInt, PositiveInt] | None = None
    """The images' height and width, likewise."""
    feature_size: tuple[PositiveInt, PositiveInt] | None = None
    """Those of the neck's map, likewise."""
    in_channel: PositiveInt | None = None
    """The width of the neck's map, likewise."""


@register("VTRANSFORM")
class DepthLSSTransform(Component):
    """Makes a bird's-eye map of the images' features (BEVFusion; Liu et al., 2023, after Lift-Splat-Shoot).

    Each cell of an image's feature map predicts a distribution over depths, with the scan's own depths as a hint. Its
    feature is spread along its ray by that distribution, and summed in the cells of the map. It reads the first of
    `image_fpn`, and gives `spatial_features_img`, `[B, C, y, x]`, of the size of the LiDAR's map.
    """

    Settings = LiftSplatSettings
    needs = ("image_fpn", "points", "camera_projections")
    gives = ("spatial_features_img",)
    frustum: Tensor

    def __init__(self, settings: LiftSplatSettings, layout: Layout) -> None:
        self._image_size = layout.needed_images("DepthLSSTransform").size
        in_channels, feature_size = _checked_input(settings, layout, self._image_size)
        self.axes = (*_map_axes(settings, layout), Axis(*settings.zbound))
        map_channels = settings.out_channel * self.axes[2].cells
        super().__init__(layout.replace(channels=map_channels))

        self.register_buffer("dx", torch.tensor([axis.step for axis in self.axes], dtype=torch.float32))
        self.register_buffer("bx", torch.tensor([axis.low + axis.step / 2 for axis in self.axes]))
        self.register_buffer("nx", torch.tensor([axis.cells for axis in self.axes]))
        self.register_buffer("frustum", make_frustum(self._image_size, feature_size, Axis(*settings.dbound)))

        self.dtransform = nn.Sequential(
            *_block(1, 8, kernel=1, bias=True),
            *_block(8, 32, kernel=5, stride=4, bias=True),
            *_block(32, _DEPTH_CHANNELS, kernel=5, stride=2, bias=True),
        )
        self.depthnet = nn.Sequential(
            *_block(_DEPTH_CHANNELS + in_channels, in_channels, bias=True),
            *_block(in_channels, in_channels, bias=True),
            nn.Conv2d(in_channels, len(self.frustum) + settings.out_channel, 1),
        )
        self.downsample = nn.Sequential()
        if settings.downsample == 2:
            for stride in (1, 2, 1):
                self.downsample.extend(_block(map_channels, map_channels, stride=stride))

    def forward(self, batch: Batch) -> Batch:
        projections = batch["camera_projections"]
        depth_images = nearest_depths(batch["points"], projections, self._image_size)
        hints = self.dtransform(depth_images)
        predicted = self.depthnet(torch.cat([hints, batch["image_fpn"][0]], dim=1))
        pooled = self.pool(predicted, frustum_cells(self.frustum, projections, self.axes))
        batch["spatial_features_img"] = self.downsample(pooled).transpose(2, 3)  # its kernels are by x, then y
        return batch

    def pool(self, predicted: Tensor, cells: Tensor) -> Tensor:
        """Splat the pixels.

        Args:
            predicted: `[B * cameras, D + C, h, w]`: each pixel's depth logits, and then its feature.
            cells: What `frustum_cells` gave.

        Returns:
            `[B, slices * C, x, y]`.
        """
        depths = len(self.frustum)
        pixels = predicted.permute(0, 2, 3, 1).flatten(0, 2)
        grid = (len(cells), *(axis.cells for axis in self.axes))
        sums = splat(pixels[:, depths:], pixels[:, :depths].softmax(1), cells.flatten(0, 3), math.prod(grid))
        # Contiguous, because a CPU's BatchNorm loses precision on channels-last maps with many equal cells.
        return sums.view(*grid[:3], -1).permute(0, 3, 1, 2).contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The buffers only repeat the config. Those of a checkpoint for another range must not overrule it."""
        for name, ours in self.named_buffers(recurse=False):
            stored = state_dict.get(prefix + name)
            if stored is None or stored.shape != ours.shape:
                continue
            if not torch.allclose(stored.cpu().float(), ours.cpu().float(), atol=1e-3):
                log.warning(f"The weights were trained with another {prefix}{name}; the config's own is kept")
            state_dict[prefix + name] = ours
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _block(in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1, bias: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=kernel // 2, bias=bias)
    return nn.Sequential(*dense_block(conv, HEAD_NORM))


def _checked_input(
    settings: LiftSplatSettings, layout: Layout, image_size: tuple[int, int]
) -> tuple[int, tuple[int, int]]:
    """The channels of the neck's map, and its height and width."""
    level = layout.of("image_fpn").image_levels[0]
    if level.stride != _FEATURE_STRIDE:
        problem = f"DepthLSSTransform needs a map of stride {_FEATURE_STRIDE}, and the neck's has {level.stride}"
        raise ConfigError(problem, fix="begin MODEL.IMAGE_BACKBONE.OUT_INDICES with 1")
    feature_size = (math.ceil(image_size[0] / level.stride), math.ceil(image_size[1] / level.stride))
    _check_stated("IMAGE_SIZE", settings.image_size, image_size)
    _check_stated("FEATURE_SIZE", settings.feature_size, feature_size)
    _check_stated("IN_CHANNEL", settings.in_channel, level.channels)
    return level.channels, feature_size


def _map_axes(settings: LiftSplatSettings, layout: Layout) -> tuple[Axis, Axis]:
    """The cells along x and y that, after DOWNSAMPLE, are those of the LiDAR's map."""
    grid = layout.needing_grid("DepthLSSTransform").grid
    low_x, low_y, _, high_x, high_y, _ = grid.point_range
    voxels_per_cell = layout.stride / settings.downsample
    x_axis = Axis(low_x, high_x, grid.voxel_size[0] * voxels_per_cell)
    y_axis = Axis(low_y, high_y, grid.voxel_size[1] * voxels_per_cell)
    _check_stated("XBOUND", settings.xbound, tuple(x_axis))
    _check_stated("YBOUND", settings.ybound, tuple(y_axis))
    return x_axis, y_axis


def _check_stated(key: str, stated: Any, actual: Any) -> None:
    if stated is not None and not torch.allclose(torch.tensor(stated).float(), torch.tensor(actual).float()):
        problem = f"MODEL.VTRANSFORM.{key} is {stated}, but the data and the components before it give {actual}"
        raise ConfigError(problem, fix="remove the key, or set it to null; it is then worked out")
