"""VirConv-L's second stage, which pools voxels on two grids."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from pcdet.models.batch import Batch
from pcdet.models.component import register
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.layout import Layout
from pcdet.models.roi_heads.output_layers import ScoreAndBox, initialise
from pcdet.models.roi_heads.roi_head import RoIHead, RoIPrediction
from pcdet.models.roi_heads.voxel_rcnn_head import GridPool, VoxelHeadSettings


class _Branch(ScoreAndBox):
    """Describes each RoI from one grid, as `[B * R, 2 * SHARED_FC[-1]]`, and can predict from that alone."""

    def __init__(self, settings: VoxelHeadSettings, layout: Layout, grid_size: int) -> None:
        super().__init__()
        width = settings.shared_fc[-1]
        self.pool = GridPool(settings.roi_grid_pool, layout, grid_size)
        self.shared_fc_layer = fully_connected(self.pool.out_channels, settings.shared_fc, settings.dp_ratio)
        self.attention = nn.Linear(width, width)  # over a sequence of one, attention is an affine map
        initialise(self.shared_fc_layer, self.attention)
        self.add_outputs(2 * width, settings)

    def forward(self, batch: Batch, rois: Tensor) -> Tensor:
        shared = self.shared_fc_layer(self.pool(batch, rois).flatten(1))
        return torch.cat([self.attention(shared), shared], dim=1)


@register("ROI_HEAD")
class TEDMHead(RoIHead):
    """Refines proposals from voxels that are pooled on a coarse and on a fine grid (VirConv-L; Wu et al., 2023).

    Each of two branches pools as Voxel R-CNN's head does. Their joined features give the detections. In training each
    branch also predicts alone, at half the weight.

    It reads `multi_scale_3d_features`, and predicts for `[B, R, 7]` RoIs.
    """

    class Settings(VoxelHeadSettings):
        """The keys of TEDMHead."""

        coarse_grid_size: PositiveInt = 4
        """The number of the coarse branch's grid points along each axis of a RoI. ROI_GRID_POOL has the fine one's."""

    needs = ("multi_scale_3d_features",)
    prediction_weights = (1.0, 0.5, 0.5)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        self.coarse = _Branch(settings, layout, settings.coarse_grid_size)
        self.fine = _Branch(settings, layout, settings.roi_grid_pool.grid_size)
        self.joint = ScoreAndBox()
        self.joint.add_outputs(4 * settings.shared_fc[-1], settings)

    def forward(self, batch: Batch, rois: Tensor) -> list[RoIPrediction]:
        coarse = self.coarse(batch, rois)
        fine = self.fine(batch, rois)
        joint = self.joint.predict(torch.cat([coarse, fine], dim=1))
        if not self.training:
            return [joint]
        return [joint, self.coarse.predict(coarse), self.fine.predict(fine)]
