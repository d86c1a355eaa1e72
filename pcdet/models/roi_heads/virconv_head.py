import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from pcdet.models.batch import Batch
from pcdet.models.component import Layout, register
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.roi_heads.roi_head import RoIHead, RoIPrediction, initialise
from pcdet.models.roi_heads.voxel_rcnn_head import GridPool, ScoreAndBox, VoxelSettings


class _Branch(ScoreAndBox):
    def __init__(self, settings: VoxelSettings, layout: Layout, size: int) -> None:
        super().__init__()
        self.pool, width = GridPool(settings.roi_grid_pool, layout, size), settings.shared_fc[-1]
        self.shared_fc_layer = fully_connected(self.pool.width, settings.shared_fc, settings.dp_ratio)
        self.attention = nn.Linear(width, width)  # over a sequence of one, attention is an affine map
        initialise(self.shared_fc_layer, self.attention)
        self.add_outputs(2 * width, settings)

    def forward(self, batch: Batch, rois: Tensor) -> Tensor:
        shared = self.shared_fc_layer(self.pool(batch, rois).flatten(1))
        return torch.cat([self.attention(shared), shared], dim=1)


@register("ROI_HEAD")
class TEDMHead(RoIHead):
    """VirConv-L's: two branches pool the same voxels on a coarse and a fine grid. Together they give the answer."""

    class Settings(VoxelSettings):
        coarse_grid_size: PositiveInt = 4

    answer_weights = (1.0, 0.5, 0.5)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        self.coarse = _Branch(settings, layout, settings.coarse_grid_size)
        self.fine = _Branch(settings, layout, settings.roi_grid_pool.grid_size)
        self.joint = ScoreAndBox().add_outputs(4 * settings.shared_fc[-1], settings)

    def forward(self, batch: Batch, rois: Tensor) -> list[RoIPrediction]:
        coarse, fine = self.coarse(batch, rois), self.fine(batch, rois)
        joint = self.joint.answer(torch.cat([coarse, fine], dim=1))
        return [joint, self.coarse.answer(coarse), self.fine.answer(fine)] if self.training else [joint]
