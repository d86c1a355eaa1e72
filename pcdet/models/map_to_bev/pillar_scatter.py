from pydantic import PositiveInt

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, Layout, register


@register("MAP_TO_BEV")
class PointPillarScatter(Component):
    """Puts each pillar's features in its cell of a map."""

    class Settings(config.Settings):
        num_bev_features: PositiveInt | None = None  # worked out if absent, and checked if present

    def __init__(self, settings: Settings, layout: Layout) -> None:
        if settings.num_bev_features not in (None, layout.channels):
            problem = (
                f"MODEL.MAP_TO_BEV.NUM_BEV_FEATURES is {settings.num_bev_features}, but the VFE gives {layout.channels}"
            )
            raise ConfigError(problem, fix="remove the key")
        super().__init__(layout.replace(scattered=True))

    def forward(self, batch: Batch) -> Batch:
        features, (nx, ny, _) = batch["pillar_features"], self.layout.grid.cells
        frame, y, x = batch["pillar_coords"].long().unbind(1)
        canvas = features.new_zeros(batch["batch_size"], features.shape[1], ny, nx)
        canvas[frame, :, y, x] = features
        batch["spatial_features"], batch["spatial_features_stride"] = canvas, 1
        return batch
