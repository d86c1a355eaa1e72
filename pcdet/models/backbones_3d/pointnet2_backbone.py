"""PointRCNN's backbone, which works on the scan's points and has no grid."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import nn

from pcdet.config import settings as config
from pcdet.config.settings import Widths
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers.grouping import BallQuerySettings
from pcdet.models.layers.point_levels import Downsampling, FeaturePropagation, Level
from pcdet.models.layout import Layout
from pcdet.models.point_rows import PointRows


class MultiScaleLevelsSettings(config.Settings):
    """The levels of set abstraction. Each list has an entry for each level, which has one for each radius."""

    npoints: tuple[PositiveInt, ...] = Field(min_length=1)
    """The points that each level samples from each frame."""
    radius: tuple[tuple[PositiveFloat, ...], ...]
    """The radii within which neighbours are pooled, in metres."""
    nsample: tuple[tuple[PositiveInt, ...], ...]
    """The most neighbours to pool."""
    mlps: tuple[tuple[Widths, ...], ...]
    """The output channels of each layer of the network that runs on the neighbours."""
    use_xyz: Literal[True] = True
    """A neighbour's offset is always an input."""

    @model_validator(mode="after")
    def _one_entry_per_level(self) -> "MultiScaleLevelsSettings":
        shapes = {tuple(map(len, levels)) for levels in (self.radius, self.nsample, self.mlps)}
        if len(shapes) > 1 or len(self.radius) != len(self.npoints):
            raise ValueError("RADIUS, NSAMPLE and MLPS need a list for each of NPOINTS, with an entry for each radius")
        return self

    def query(self, level: int) -> BallQuerySettings:
        """How one level pools the one before it."""
        keys = {"MLPS": self.mlps[level], "POOL_RADIUS": self.radius[level], "NSAMPLE": self.nsample[level]}
        return config.parse_settings(BallQuerySettings, keys, "MODEL.BACKBONE_3D.SA_CONFIG")


@register("BACKBONE_3D")
class PointNet2MSG(Component):
    """Gives every point of the scan features from several scales around it (PointNet++; Qi et al., 2017).

    Each level samples fewer points and pools wider balls. The features then go back level by level. It reads `points`,
    `[P, 1 + C]`, and gives `point_coords`, `[P, 4]`, and `point_features`, `[P, FP_MLPS[0][-1]]`. The frames may have
    any numbers of points.
    """

    class Settings(config.Settings):
        """The keys of PointNet2MSG."""

        sa_config: MultiScaleLevelsSettings
        """The way down."""
        fp_mlps: tuple[Widths, ...]
        """The way back: the layers' widths at the scan's points, and then at each level but the last."""

        @model_validator(mode="after")
        def _one_entry_per_level(self) -> "PointNet2MSG.Settings":
            if len(self.fp_mlps) != len(self.sa_config.npoints) or not all(self.fp_mlps):
                raise ValueError("FP_MLPS needs a list of widths for each of SA_CONFIG.NPOINTS")
            return self

    needs = ("points",)
    gives = ("point_coords", "point_features")

    def __init__(self, settings: Settings, layout: Layout) -> None:
        width = settings.fp_mlps[0][-1]
        super().__init__(layout.replace(channels=width, keypoint_channels=(width, width), point_key="point_coords"))
        level_widths = [layout.point_channels - 3]
        self.SA_modules = nn.ModuleList()
        for level, count in enumerate(settings.sa_config.npoints):
            query = settings.sa_config.query(level)
            self.SA_modules.append(Downsampling(query, level_widths[-1], count))
            level_widths.append(query.channels)

        self.FP_modules = nn.ModuleList()
        carried_widths = [*(widths[-1] for widths in settings.fp_mlps[1:]), level_widths[-1]]
        for level, widths in enumerate(settings.fp_mlps):
            self.FP_modules.append(FeaturePropagation((carried_widths[level] + level_widths[level], *widths)))

    def forward(self, batch: Batch) -> Batch:
        points = batch["points"]
        levels = [Level(PointRows.of_rows(points, batch["batch_size"]), points[:, 4:])]
        for layer in self.SA_modules:
            levels.append(layer(levels[-1]))
        level = levels.pop()
        for layer in reversed(self.FP_modules):
            level = layer(levels.pop(), level)
        batch["point_coords"] = points[:, :4]
        batch["point_features"] = level.features
        return batch
