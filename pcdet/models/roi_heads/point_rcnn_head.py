"""PointRCNN's second stage, which runs a small PointNet++ on the points in each RoI."""

from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.config.settings import Widths
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import register
from pcdet.models.layers.grouping import BallQuerySettings
from pcdet.models.layers.point_levels import ALL_IN_ONE, Downsampling, Level
from pcdet.models.layers.rows import shared_mlp
from pcdet.models.layout import Layout
from pcdet.models.point_rows import PointRows
from pcdet.models.roi_heads.local_frame import points_into_frame
from pcdet.models.roi_heads.output_layers import initialise, output_stack
from pcdet.models.roi_heads.roi_head import RoIHead, RoIPrediction
from pcdet.models.roi_heads.settings import RefiningHeadSettings
from pcdet.models.targets.points import BOX_MARGIN
from pcdet.ops.neighbours import group_valid_rows
from pcdet.ops.regions import box_query
from pcdet.ops.transfers import constant

_OWN_COLUMNS = 5  # a pooled point's x, y and z, its score and its depth


class RoIPointPoolSettings(config.Settings):
    """Which points a RoI takes."""

    pool_extra_width: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (0, 0, 0)
    """Metres that are added to a RoI's length, width and height."""
    num_sampled_points: PositiveInt = 512
    """It takes the first so many. With fewer, they are repeated."""
    depth_normalizer: PositiveFloat = 70.0
    """A point's distance from the sensor is an input, in units of so many metres."""


class RoILevelsSettings(config.Settings):
    """The levels of set abstraction within a RoI. Each list has an entry for each level."""

    npoints: tuple[PositiveInt | Literal[-1], ...] = Field(min_length=1)
    """The points that each level samples. The last is -1, which pools all that are left into one."""
    radius: tuple[PositiveFloat, ...]
    """The radius within which neighbours are pooled, in metres."""
    nsample: tuple[PositiveInt, ...]
    """The most neighbours to pool."""
    mlps: tuple[Widths, ...]
    """The output channels of each layer of the network that runs on the neighbours."""

    @model_validator(mode="after")
    def _one_entry_per_level(self) -> "RoILevelsSettings":
        if len({len(self.npoints), len(self.radius), len(self.nsample), len(self.mlps)}) > 1:
            raise ValueError("RADIUS, NSAMPLE and MLPS need an entry for each of NPOINTS")
        if self.npoints[-1] != ALL_IN_ONE:
            raise ValueError("NPOINTS must end in -1, so that one vector describes each RoI")
        return self

    def query(self, level: int) -> BallQuerySettings:
        """How one level pools the one before it."""
        keys = {"MLPS": [self.mlps[level]], "POOL_RADIUS": [self.radius[level]], "NSAMPLE": [self.nsample[level]]}
        return config.parse_settings(BallQuerySettings, keys, "MODEL.ROI_HEAD.SA_CONFIG")


@register("ROI_HEAD")
class PointRCNNHead(RoIHead):
    """Refines proposals from the points in them, seen in each RoI's own frame (PointRCNN; Shi, Wang and Li, 2019).

    It reads the points with their `point_features` and `point_logits`, and passes no gradient back to those. The RoIs
    are `[B, R, 7]`.
    """

    class Settings(RefiningHeadSettings):
        """The keys of PointRCNNHead. It has no SHARED_FC."""

        roi_point_pool: RoIPointPoolSettings = RoIPointPoolSettings()
        """Which points a RoI takes."""
        xyz_up_layer: Widths = Field(default=(128, 128), min_length=1)
        """The widths of the layers on a point's position, score and depth. The last is that of the points' features."""
        use_bn: bool = False
        """Whether those layers, and the one that merges their result with the features, have a BatchNorm."""
        sa_config: RoILevelsSettings
        """The set abstraction."""

    settings: Settings

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        self.needs = (layout.point_key, "point_features", "point_logits")
        _, width = layout.needed_keypoints("PointRCNNHead")
        if settings.xyz_up_layer[-1] != width:
            problem = f"MODEL.ROI_HEAD.XYZ_UP_LAYER must end in {width}, the width of the points' features"
            raise ConfigError(problem, fix="change its last entry")

        self.SA_modules = nn.ModuleList()
        channels = width
        for level, count in enumerate(settings.sa_config.npoints):
            query = settings.sa_config.query(level)
            self.SA_modules.append(Downsampling(query, channels, count))
            channels = query.channels
        self.xyz_up_layer = shared_mlp((_OWN_COLUMNS, *settings.xyz_up_layer), settings.use_bn)
        self.merge_down_layer = shared_mlp((2 * width, width), settings.use_bn)
        self.cls_layers = output_stack(channels, settings.cls_fc, 1, settings.dp_ratio)
        self.reg_layers = output_stack(channels, settings.reg_fc, 7, settings.dp_ratio)
        initialise(self, last_std=0.001)

    @torch.no_grad()
    def pool(self, batch: Batch, rois: Tensor) -> Tensor:
        """`[B * R, NUM_SAMPLED_POINTS, 5 + C]`: a point's place in its RoI, score, depth and features, or all zeros."""
        pooling = self.settings.roi_point_pool
        points = PointRows.of_batch(batch, self.layout)
        enlarged = rois + constant((0, 0, 0, *pooling.pool_extra_width, 0), like=rois)
        rows, counts = box_query(points.xyz, points.starts, enlarged, pooling.num_sampled_points, BOX_MARGIN)
        slots = torch.arange(pooling.num_sampled_points, device=rois.device)
        rows = rows.gather(2, slots % counts[..., None].clamp(min=1)).flatten(0, 1)

        local = points_into_frame(group_valid_rows(points.xyz, rows), rois.flatten(0, 1)[:, None])
        depths = points.xyz.norm(dim=1, keepdim=True) / pooling.depth_normalizer - 0.5
        described = torch.cat([batch["point_logits"].sigmoid()[:, None], depths, batch["point_features"]], dim=1)
        return torch.cat([local.where(rows[..., None] >= 0, 0), group_valid_rows(described, rows)], dim=2)

    def forward(self, batch: Batch, rois: Tensor) -> list[RoIPrediction]:
        pooled = self.pool(batch, rois)
        own, features = pooled.flatten(0, 1).tensor_split([_OWN_COLUMNS], dim=1)
        merged = self.merge_down_layer(torch.cat([self.xyz_up_layer(own), features], dim=1))
        level = Level(PointRows.of_frames(pooled[..., :3]), merged)  # each RoI is a frame of its own
        for layer in self.SA_modules:
            level = layer(level)
        shared = level.features[..., None]
        return [RoIPrediction(self.cls_layers(shared), self.reg_layers(shared))]
