"""Part-A2's second stage, which pools the points in each RoI into a small grid and convolves that."""

from typing import NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import register
from pcdet.models.layers.blocks import fully_connected, sparse_block
from pcdet.models.layout import Layout
from pcdet.models.point_rows import PointRows
from pcdet.models.postprocess.settings import Fraction
from pcdet.models.roi_heads.local_frame import points_into_frame
from pcdet.models.roi_heads.output_layers import initialise, output_stack
from pcdet.models.roi_heads.roi_head import RoIHead, RoIPrediction
from pcdet.models.roi_heads.settings import RefiningHeadSettings
from pcdet.models.targets.box_coder import SMALLEST_SIZE
from pcdet.models.targets.points import BOX_MARGIN
from pcdet.ops.neighbours import group_valid_rows
from pcdet.ops.regions import box_query
from pcdet.ops.window import opens_run
from pcdet.sparse.coordinates import Coordinates

_HIDDEN_WIDTH = 64


class RoIAwarePoolSettings(config.Settings):
    """How a RoI pools the points in it."""

    pool_size: PositiveInt = 12
    """The cells along each axis of a RoI."""
    num_features: int = Field(default=128, gt=0, multiple_of=2)
    """The width of a cell after the convolutions: half for the parts, and half for the backbone's features."""
    max_points_per_voxel: int = Field(default=128, ge=2)
    """One more than the points that a cell keeps. It keeps the first."""


class CellPoints(NamedTuple):
    """N pairs of a point and a RoI's cell that holds it.

    Attributes:
        cells: The cells that hold any, as the sites of a sparse tensor: a frame is a RoI, and the axes are x, y and z.
        rows: `[N]`, the points.
        sites: `[N]` int64, their cells. A point beyond its cell's cap has the number after the last cell's.
    """

    cells: Coordinates
    rows: Tensor
    sites: Tensor

    def pool(self, features: Tensor, reduction: str) -> sparse.SparseConvTensor:
        """Reduce the points' `features`, `[P, C]`, in each cell, to their `mean` or their `amax`."""
        values = group_valid_rows(features, self.rows)
        pooled = values.new_zeros(self.cells.rows + 1, values.shape[1])
        pooled = pooled.scatter_reduce(0, self.sites[:, None].expand_as(values), values, reduction, include_self=False)
        return sparse.SparseConvTensor._on(pooled[:-1], self.cells)


def points_by_cell(points: PointRows, rois: Tensor, size: int, cap: int) -> CellPoints:
    """Sort the points in each of `rois`, `[B, R, 7]`, into its `size ** 3` cells, at most `cap` to a cell.

    It reads the device twice: for the number of pairs, and for that of the cells.
    """
    starts = points.starts
    counts = box_query(points.xyz, starts, rois, 0, BOX_MARGIN)[1].flatten().long()
    most, total = torch.stack([counts.max(), counts.sum()]).tolist()
    listed, _ = box_query(points.xyz, starts, rois, most, BOX_MARGIN)
    places = torch.arange(total, device=rois.device)
    owners = torch.repeat_interleave(counts, output_size=total)
    rows = listed.flatten(0, 1)[owners, places - (counts.cumsum(0) - counts)[owners]]

    boxes = rois.flatten(0, 1)[owners]
    extent = boxes[:, 3:6].clamp(min=SMALLEST_SIZE)
    from_corner = points_into_frame(points.xyz[rows], boxes) + extent / 2
    x, y, z = (from_corner / (extent / size)).long().clamp(0, size - 1).unbind(1)
    keys, order = (((owners * size + x) * size + y) * size + z).sort(stable=True)
    opens_cell = opens_run(keys)
    cell_count = int(opens_cell.sum())

    sites = opens_cell.cumsum(0) - 1
    cells = Coordinates(keys.new_empty(cell_count).scatter_(0, sites, keys), (size, size, size), len(counts))
    is_kept = places - torch.searchsorted(keys, keys) < cap
    return CellPoints(cells, rows[order], sites.where(is_kept, cell_count))


@register("ROI_HEAD")
class PartA2FCHead(RoIHead):
    """Refines proposals from where their points believe they lie in the object (Part-A2; Shi et al., 2020).

    Each RoI is cut into a grid whose empty cells stay empty, so the grid shows how the RoI sits on the points. If the
    RoI fits, each point's predicted part agrees with its cell. Sparse convolutions and an MLP judge that.

    It reads the points with their `point_features`, `point_logits` and `point_part_logits`. The RoIs are `[B, R, 7]`.
    """

    class Settings(RefiningHeadSettings):
        """The keys of PartA2FCHead."""

        roi_aware_pool: RoIAwarePoolSettings = RoIAwarePoolSettings()
        """How a RoI pools points."""
        seg_mask_score_thresh: Fraction = 0.3
        """A point that scores less than this passes on no part."""
        disable_part: bool = False
        """Whether a point's position in the LiDAR frame takes the place of its part."""

    settings: Settings

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        self.needs = (layout.point_key, "point_features", "point_logits")
        if not settings.disable_part:
            self.needs += ("point_part_logits",)
        pooling = settings.roi_aware_pool
        _, point_channels = layout.needed_keypoints("PartA2FCHead")
        self.conv_part = _convolutions(4, pooling.num_features // 2)
        self.conv_rpn = _convolutions(point_channels, pooling.num_features // 2)
        pooled_channels = pooling.num_features * pooling.pool_size**3
        self.shared_fc_layer = fully_connected(pooled_channels, settings.shared_fc, settings.dp_ratio, as_conv=True)
        self.cls_layers = output_stack(settings.shared_fc[-1], settings.cls_fc, 1, settings.dp_ratio)
        self.reg_layers = output_stack(settings.shared_fc[-1], settings.reg_fc, 7, settings.dp_ratio)
        initialise(self.shared_fc_layer, self.cls_layers, self.reg_layers, last_std=0.001)

    def pool(self, batch: Batch, rois: Tensor) -> tuple[sparse.SparseConvTensor, sparse.SparseConvTensor]:
        """In each cell, the mean of its points' parts and scores, and the maximum of their features."""
        points = PointRows.of_batch(batch, self.layout)
        scores = batch["point_logits"].detach().sigmoid()[:, None]
        parts = points.xyz if self.settings.disable_part else batch["point_part_logits"].sigmoid()
        parts = parts.where(scores >= self.settings.seg_mask_score_thresh, 0)
        pooling = self.settings.roi_aware_pool
        in_cells = points_by_cell(points, rois, pooling.pool_size, pooling.max_points_per_voxel - 1)
        return in_cells.pool(torch.cat([parts, scores], dim=1), "mean"), in_cells.pool(batch["point_features"], "amax")

    def forward(self, batch: Batch, rois: Tensor) -> list[RoIPrediction]:
        parts, features = self.pool(batch, rois)
        joined = torch.cat([self.conv_rpn(features).features, self.conv_part(parts).features], dim=1)
        shared = self.shared_fc_layer(parts.replace_feature(joined).dense().flatten(1)[..., None])
        return [RoIPrediction(self.cls_layers(shared), self.reg_layers(shared))]


def _convolutions(in_channels: int, out_channels: int) -> nn.Module:
    return sparse.SparseSequential(
        sparse_block(sparse.SubMConv3d(in_channels, _HIDDEN_WIDTH, 3, bias=False)),
        sparse_block(sparse.SubMConv3d(_HIDDEN_WIDTH, out_channels, 3, bias=False)),
    )
