"""HEDNet's backbone, and the sparse 3D part that SAFDNet shares with it."""

import math
from collections.abc import Callable, Sequence

from pydantic import Field, PositiveInt, model_validator
from torch import nn

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.backbones_3d.voxel_backbone import depth_after, depth_halving, voxel_tensor
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers.blocks import kaiming_, sparse_block
from pcdet.models.layers.encoder_decoder import DenseEncoderDecoder, SparseEncoderDecoder, residual_units
from pcdet.models.layout import Layout
from pcdet.models.map_to_bev.height_compression import fitting_depths

Levels = tuple[PositiveInt, ...]  # a value for each level of an encoder-decoder
STRIDE = 8


class SparseTrunkSettings(config.Settings):
    """The keys of the sparse 3D encoder-decoders (SED). Each list has an entry for each of their levels."""

    sed_feature_dim: PositiveInt = 64
    """Their width."""
    sed_num_layers: PositiveInt = 2
    """How many of them follow the stem."""
    sed_num_sbb: Levels = Field(default=(2, 1, 1), min_length=1)
    """The residual units of each level."""
    sed_down_stride: Levels = (1, 2, 2)
    """The stride from the level before. The first must be 1."""
    sed_down_kernel_size: Levels = (3, 3, 3)
    """The kernel size of that strided layer."""

    @model_validator(mode="after")
    def _sparse_levels_agree(self) -> "SparseTrunkSettings":
        check_levels("SED", self.sed_down_stride, self.sed_num_sbb, self.sed_down_kernel_size)
        return self

    def encoder_decoder(self, width: int) -> SparseEncoderDecoder:
        """Build one of them."""
        return SparseEncoderDecoder(3, width, self.sed_num_sbb, self.sed_down_stride, self.sed_down_kernel_size)


def check_levels(prefix: str, strides: Levels, *others: Levels) -> None:
    """For a validator: the lists of an encoder-decoder must describe the same levels."""
    if any(len(values) != len(strides) for values in others) or strides[0] != 1:
        raise ValueError(f"each {prefix} list needs one entry for each level, and {prefix}_DOWN_STRIDE starts with 1")


class SparseTrunk(Component):
    """A stem down to stride 8, sparse encoder-decoders there, and a transition that leaves a quarter of the depth.

    Args:
        settings: The encoder-decoders.
        layout: The layout of the input.
        stem_layers: Builds what follows the stem's first and second strided layers, from the width there.
        out_channels: The width of the transition.
    """

    needs = ("voxel_features",)

    def __init__(
        self,
        settings: SparseTrunkSettings,
        layout: Layout,
        stem_layers: Callable[[int], Sequence[nn.Module]],
        out_channels: int,
    ) -> None:
        super().__init__(layout.replace(channels=out_channels, stride=STRIDE, multiple=STRIDE, depth_for=_output_depth))
        width = settings.sed_feature_dim

        def strided(in_channels: int, out_channels: int, z_stride: int) -> nn.Module:
            return sparse_block(sparse.SparseConv3d(in_channels, out_channels, 3, (z_stride, 2, 2), 1, bias=False))

        self.stem = sparse.SparseSequential(
            kaiming_(sparse_block(sparse.SubMConv3d(layout.channels, 16, 3, bias=False))),
            *residual_units(3, 16, count=2),
            strided(16, 32, z_stride=2),
            *stem_layers(32),
            strided(32, 64, z_stride=2),
            *stem_layers(64),
            strided(64, width, z_stride=1),
        )
        self.sed_layers = nn.ModuleList(settings.encoder_decoder(width) for _ in range(settings.sed_num_layers))
        self.transition = sparse.SparseSequential(
            depth_halving(width, out_channels, z_padding=0), depth_halving(out_channels, out_channels, z_padding=0)
        )

    def encode(self, batch: Batch) -> sparse.SparseConvTensor:
        """From the voxels to the transition's output."""
        x = self.stem(voxel_tensor(batch, self.layout))
        for layer in self.sed_layers:
            x = layer(x)
        return self.transition(x)


@register("BACKBONE_3D")
class HEDNet(SparseTrunk):
    """Encodes voxels with sparse and then dense encoder-decoders (HEDNet; Zhang et al., 2023).

    The sparse blocks connect the distant parts of a large object, and the dense ones carry its features to its empty
    centre. It reads `voxel_features`, `[V, C]`, and gives `spatial_features_2d` at stride 8, so the model has no
    MAP_TO_BEV and no BACKBONE_2D.
    """

    class Settings(SparseTrunkSettings):
        """The keys of HEDNet. Those with DED describe the dense encoder-decoders."""

        ded_feature_dim: PositiveInt = 128
        """Their width, which is SED_FEATURE_DIM times the slices along z that the transition leaves."""
        ded_num_layers: PositiveInt = 4
        """How many there are."""
        ded_num_sbb: Levels = Field(default=(2, 1, 1), min_length=1)
        """The residual units of each level."""
        ded_down_stride: Levels = (1, 2, 2)
        """The stride from the level before. The first must be 1."""

        @model_validator(mode="after")
        def _dense_levels_agree(self) -> "HEDNet.Settings":
            check_levels("DED", self.ded_down_stride, self.ded_num_sbb)
            return self

    gives = ("spatial_features_2d",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout, lambda width: [settings.encoder_decoder(width)], settings.sed_feature_dim)
        width = settings.ded_feature_dim
        depths = fitting_depths(self.layout, width)
        if not depths:
            problem = "MODEL.BACKBONE_3D.DED_FEATURE_DIM is no multiple of SED_FEATURE_DIM"
            raise ConfigError(problem, fix="make it twice as large, for a grid of 40 cells along z")
        multiple = STRIDE * math.prod(settings.ded_down_stride)
        self.layout = self.layout.replace(channels=width, multiple=multiple, depths=depths)
        self.ded_layers = nn.ModuleList()
        for _ in range(settings.ded_num_layers):
            self.ded_layers.append(DenseEncoderDecoder(width, settings.ded_num_sbb, settings.ded_down_stride))

    def forward(self, batch: Batch) -> Batch:
        x = self.encode(batch).dense().flatten(1, 2)
        for layer in self.ded_layers:
            x = layer(x)
        batch["spatial_features_2d"] = x
        return batch


def _output_depth(cells: int) -> int:
    return depth_after(cells, paddings=(1, 1, 0, 0))
