"""PillarNet's backbones: sparse 2D convolutions on pillars."""

from typing import ClassVar

from pydantic import PositiveInt
from torch import nn

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers.blocks import dense_block, dense_unit, sparse_stage, submanifold_unit
from pcdet.models.layout import Layout


@register("BACKBONE_3D")
class PillarBackBone8x(Component):
    """Encodes pillars with sparse 2D convolutions (PillarNet; Shi, Li and Ma, 2022).

    Four sparse stages go down to stride 8, where the map is full enough to be dense, and a dense stage goes on to
    stride 16. It reads `pillar_features`, `[V, C]`, and gives those two maps as `x_conv4` and `x_conv5` of
    `multi_scale_2d_features`, each `[B, NUM_FILTERS[-1], y, x]`.
    """

    class Settings(config.Settings):
        """The keys of the pillar backbones."""

        num_filters: tuple[PositiveInt, PositiveInt, PositiveInt] = (64, 128, 256)
        """The widths of the second to fourth stages. The first has the encoder's, and the fifth has the fourth's."""

    needs = ("pillar_features", "pillar_coords")
    gives = ("multi_scale_2d_features",)
    residual: ClassVar[bool] = False

    def __init__(self, settings: Settings, layout: Layout) -> None:
        width1 = layout.channels
        width2, width3, width4 = settings.num_filters
        super().__init__(layout.replace(channels=width4, stride=8, multiple=16))

        def stage(in_channels: int, out_channels: int) -> sparse.SparseSequential:
            down = sparse.SparseConv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=False)
            return sparse_stage(down, self.residual, bias=True)

        first_units = [submanifold_unit(2, width1, self.residual, bias=True) for _ in range(2)]
        self.conv1 = sparse.SparseSequential(*first_units)
        self.conv2 = stage(width1, width2)
        self.conv3 = stage(width2, width3)
        self.conv4 = stage(width3, width4)
        dense_down = nn.Sequential(*dense_block(nn.Conv2d(width4, width4, 3, stride=2, padding=1, bias=False)))
        dense_units = [dense_unit(width4, self.residual, bias=True) for _ in range(2)]
        self.conv5 = nn.Sequential(dense_down, *dense_units)

    def forward(self, batch: Batch) -> Batch:
        x = pillar_tensor(batch, self.layout)
        for stage in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = stage(x)
        fine = x.dense()
        batch["multi_scale_2d_features"] = {"x_conv4": fine, "x_conv5": self.conv5(fine)}
        return batch


@register("BACKBONE_3D")
class PillarRes18BackBone8x(PillarBackBone8x):
    """PillarBackBone8x with two residual units in each stage, as in ResNet-18."""

    residual = True


def pillar_tensor(batch: Batch, layout: Layout) -> sparse.SparseConvTensor:
    """A batch's pillar features as a sparse tensor with two axes."""
    nx, ny, _ = layout.grid.cells
    return sparse.SparseConvTensor(batch["pillar_features"], batch["pillar_coords"], (ny, nx), batch["batch_size"])
