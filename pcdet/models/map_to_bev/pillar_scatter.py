"""From pillars to a bird's-eye map."""

from pydantic import PositiveInt
from torch import Tensor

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
    _depth = 1

    def __init__(self, settings: Settings, layout: Layout) -> None:
        stated = settings.num_bev_features
        if stated not in (None, layout.channels):
            problem = f"MODEL.MAP_TO_BEV.NUM_BEV_FEATURES is {stated}, but its input gives {layout.channels}"
            raise ConfigError(problem, fix="remove the key")
        super().__init__(layout.replace(scattered=keeps_forward_of(self, PointPillarScatter)))

    def forward(self, batch: Batch) -> Batch:
        frame, y, x = batch["pillar_coords"].long().unbind(1)
        return self._scatter(batch, frame, y, x)

    def _scatter(self, batch: Batch, frame: Tensor, y: Tensor, x: Tensor, z: Tensor | None = None) -> Batch:
        """With a `z`, the slices along it are stacked as channels, and z varies fastest among those."""
        features = batch["pillar_features"]
        nx, ny = self.layout.map_size
        channels = [features.shape[1]]
        in_cell: tuple[slice | Tensor, ...] = (slice(None),)
        if z is not None:
            channels.append(self._depth)
            in_cell += (z,)
        if self.channels_last:
            canvas = features.new_zeros(batch["batch_size"], ny, nx, *channels)
            canvas[(frame, y, x, *in_cell)] = features
            canvas = canvas.flatten(3).permute(0, 3, 1, 2)
        else:
            canvas = features.new_zeros(batch["batch_size"], *channels, ny, nx)
            canvas[(frame, *in_cell, y, x)] = features
            canvas = canvas.flatten(1, -3)
        batch["spatial_features"] = canvas
        batch["spatial_features_stride"] = self.layout.stride
        return batch


@register("MAP_TO_BEV")
class PointPillarScatter3d(PointPillarScatter):
    """Puts each voxel's features in its cell of a map of zeros, with the slices along z as channels.

    It reads `pillar_features`, `[V, C]`, with their `voxel_coords`, and gives `spatial_features`, `[B, C * z, y, x]`.
    """

    class Settings(PointPillarScatter.Settings):
        """The keys of PointPillarScatter3d."""

        input_shape: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
        """The input's cells along x, y and z. They follow from the grid and the backbone, so only z is read."""

    needs = ("pillar_features", "voxel_coords")

    def __init__(self, settings: Settings, layout: Layout) -> None:
        self._depth = settings.input_shape[2] if settings.input_shape else layout.depth
        if self._depth < layout.depth:
            problem = f"MODEL.MAP_TO_BEV.INPUT_SHAPE is {self._depth} high, but its input {layout.depth}"
            raise ConfigError(problem, fix="remove the key")
        super().__init__(settings, layout.replace(channels=layout.channels * self._depth))

    def forward(self, batch: Batch) -> Batch:
        frame, z, y, x = batch["voxel_coords"].long().unbind(1)
        return self._scatter(batch, frame, y, x, z)
