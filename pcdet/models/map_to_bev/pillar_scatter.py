"""From pillars to a bird's-eye map."""

from pydantic import PositiveInt

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, keeps_forward_of, register
from pcdet.models.layout import Layout


@register("MAP_TO_BEV")
class PointPillarScatter(Component):
    """Puts each pillar's features in its cell of a map of zeros (PointPillars; Lang et al., 2019).

    It reads `pillar_features`, `[V, C]`, and gives `spatial_features`, `[B, C, y, x]`.

    Attributes:
        channels_last: Whether the map has its channels last in memory.
    """

    class Settings(config.Settings):
        """The keys of PointPillarScatter."""

        num_bev_features: PositiveInt | None = None
        """The channels of the map. They are worked out if the key is absent, and checked if it is present."""

    needs = ("pillar_features", "pillar_coords")
    gives = ("spatial_features", "spatial_features_stride")
    channels_last = False

    def __init__(self, settings: Settings, layout: Layout) -> None:
        stated = settings.num_bev_features
        if stated not in (None, layout.channels):
            problem = f"MODEL.MAP_TO_BEV.NUM_BEV_FEATURES is {stated}, but the VFE gives {layout.channels}"
            raise ConfigError(problem, fix="remove the key")
        super().__init__(layout.replace(scattered=keeps_forward_of(self, PointPillarScatter)))

    def forward(self, batch: Batch) -> Batch:
        features = batch["pillar_features"]
        frame, y, x = batch["pillar_coords"].long().unbind(1)
        nx, ny, _ = self.layout.grid.cells
        if self.channels_last:
            canvas = features.new_zeros(batch["batch_size"], ny, nx, features.shape[1])
            canvas[frame, y, x] = features
            canvas = canvas.permute(0, 3, 1, 2)
        else:
            canvas = features.new_zeros(batch["batch_size"], features.shape[1], ny, nx)
            canvas[frame, :, y, x] = features
        batch["spatial_features"] = canvas
        batch["spatial_features_stride"] = 1
        return batch
