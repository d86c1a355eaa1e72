from typing import ClassVar

from pydantic import PositiveInt
from torch import nn

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import Component, Layout, register
from pcdet.models.layers.blocks import dense_block, dense_unit, sparse_stage, submanifold_unit


@register("BACKBONE_3D")
class PillarBackBone8x(Component):
    """PillarNet's encoder: four sparse 2D stages down to stride 8, and a dense one at stride 16."""

    class Settings(config.Settings):
        num_filters: tuple[PositiveInt, PositiveInt, PositiveInt] = (64, 128, 256)  # the first stage has the VFE's

    residual: ClassVar[bool] = False

    def __init__(self, settings: Settings, layout: Layout) -> None:
        c1, (c2, c3, c4) = layout.channels, settings.num_filters
        super().__init__(layout.replace(channels=c4, stride=8, multiple=16))

        def stage(c_in: int, c_out: int) -> sparse.SparseSequential:
            return sparse_stage(sparse.SparseConv2d(c_in, c_out, 3, 2, 1, bias=False), self.residual, bias=True)

        self.conv1 = sparse.SparseSequential(*(submanifold_unit(2, c1, self.residual, bias=True) for _ in range(2)))
        self.conv2, self.conv3, self.conv4 = stage(c1, c2), stage(c2, c3), stage(c3, c4)
        down = nn.Sequential(*dense_block(nn.Conv2d(c4, c4, 3, 2, 1, bias=False)))
        self.conv5 = nn.Sequential(down, *(dense_unit(c4, self.residual, bias=True) for _ in range(2)))

    def forward(self, batch: Batch) -> Batch:
        nx, ny, _ = self.layout.grid.cells
        x = sparse.SparseConvTensor(batch["pillar_features"], batch["pillar_coords"], (ny, nx), batch["batch_size"])
        fine = self.conv4(self.conv3(self.conv2(self.conv1(x)))).dense()
        batch["multi_scale_2d_features"] = {"x_conv4": fine, "x_conv5": self.conv5(fine)}
        return batch


@register("BACKBONE_3D")
class PillarRes18BackBone8x(PillarBackBone8x):
    residual = True
