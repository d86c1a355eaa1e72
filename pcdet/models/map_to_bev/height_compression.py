from pydantic import PositiveInt

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, Layout, register

_DEEPEST_GRID = 4096  # cells; bounds the search for depths that fit


@register("MAP_TO_BEV")
class HeightCompression(Component):
    """Makes the sparse features dense, and stacks their slices along z as channels."""

    class Settings(config.Settings):
        num_bev_features: PositiveInt | None = None  # worked out if absent, and checked if present

    def __init__(self, settings: Settings, layout: Layout) -> None:
        depth_for, stated = layout.depth_for or int, settings.num_bev_features
        channels = {cells: layout.channels * depth_for(cells) for cells in range(1, _DEEPEST_GRID + 1)}
        actual = layout.channels * depth_for(layout.grid.cells[2])
        depths = tuple(cells for cells, count in channels.items() if count and stated in (None, count))
        advice = f"set MODEL.MAP_TO_BEV.NUM_BEV_FEATURES to {actual}" if actual else ""
        if not depths:
            problem = f"MODEL.MAP_TO_BEV.NUM_BEV_FEATURES is {stated}, but each slice has {layout.channels} channels"
            raise ConfigError(problem, fix=advice or "remove the key")
        super().__init__(
            layout.replace(channels=actual or layout.channels, depths=depths, depth_advice=advice, scattered=True)
        )

    def forward(self, batch: Batch) -> Batch:
        batch["spatial_features"] = batch["encoded_spconv_tensor"].dense().flatten(1, 2)
        batch["spatial_features_stride"] = batch["encoded_spconv_tensor_stride"]
        return batch
