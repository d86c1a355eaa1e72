"""From a sparse 3D backbone's output to a bird's-eye map."""

from pydantic import PositiveInt
from torch import Tensor

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, keeps_forward_of, register
from pcdet.models.layout import Layout
from pcdet.sparse import SparseConvTensor

_DEEPEST_GRID = 4096  # cells; bounds the search for depths that fit


@register("MAP_TO_BEV")
class HeightCompression(Component):
    """Makes the sparse features dense, and stacks their slices along z as channels (SECOND; Yan, Mao and Li, 2018).

    It reads `encoded_spconv_tensor`, with C channels on a grid of `[D, H, W]`, and gives `spatial_features`,
    `[B, C * D, H, W]`.

    Attributes:
        channels_last: Whether the map has its channels last in memory.
    """

    class Settings(config.Settings):
        """The keys of HeightCompression."""

        num_bev_features: PositiveInt | None = None
        """The channels of the map. They are worked out if the key is absent, and checked if it is present."""

    needs = ("encoded_spconv_tensor", "encoded_spconv_tensor_stride")
    gives = ("spatial_features", "spatial_features_stride")
    channels_last = False

    def __init__(self, settings: Settings, layout: Layout) -> None:
        stated = settings.num_bev_features
        actual = _map_channels(layout, layout.grid.cells[2])
        advice = ""
        if actual:
            advice = f"set MODEL.MAP_TO_BEV.NUM_BEV_FEATURES to {actual}"
        depths = fitting_depths(layout, stated)
        if not depths:
            problem = f"MODEL.MAP_TO_BEV.NUM_BEV_FEATURES is {stated}, but each slice has {layout.channels} channels"
            raise ConfigError(problem, fix=advice or "remove the key")
        # A grid of another depth is refused later, once all that the network needs of it is known.
        output = layout.replace(
            channels=actual or layout.channels,
            depths=depths,
            depth_advice=advice,
            scattered=keeps_forward_of(self, HeightCompression),
        )
        super().__init__(output)

    def forward(self, batch: Batch) -> Batch:
        if self.channels_last:
            batch["spatial_features"] = _map_with_channels_last(batch["encoded_spconv_tensor"])
        else:
            batch["spatial_features"] = batch["encoded_spconv_tensor"].dense().flatten(1, 2)
        batch["spatial_features_stride"] = batch["encoded_spconv_tensor_stride"]
        return batch


def _map_with_channels_last(x: SparseConvTensor) -> Tensor:
    """`x.dense().flatten(1, 2)`, written straight into memory of the order `[B, H, W, C, D]`."""
    x = x.coalesce("mean")
    depth, height, width = x.spatial_shape
    frame, z, y, column = x.indices.unbind(1)
    volume = x.features.new_zeros(x.batch_size, height, width, x.features.shape[1], depth)
    volume[frame, y, column, :, z] = x.features
    return volume.flatten(3).permute(0, 3, 1, 2)


def _map_channels(layout: Layout, grid_depth: int) -> int:
    """The map's channels for a grid of that depth. Zero if the grid is too shallow for the backbone."""
    if layout.depth_for is None:
        return layout.channels * grid_depth
    return layout.channels * layout.depth_for(grid_depth)


def fitting_depths(layout: Layout, stated_channels: int | None) -> tuple[int, ...]:
    """The depths of the grid that give a map, and one of the stated width if there is one."""
    depths = []
    for grid_depth in range(1, _DEEPEST_GRID + 1):
        channels = _map_channels(layout, grid_depth)
        if channels and stated_channels in (None, channels):
            depths.append(grid_depth)
    return tuple(depths)
