"""Part-A2's sparse U-Net, which gives every input voxel features of its own."""

import torch

from pcdet import sparse
from pcdet.models.backbones_3d.voxel_backbone import VoxelBackBone8x, VoxelBackboneSettings
from pcdet.models.batch import Batch
from pcdet.models.component import register
from pcdet.models.layers.blocks import sparse_block, submanifold_unit
from pcdet.models.layers.grouping import voxel_centres
from pcdet.models.layout import Layout
from pcdet.models.point_rows import PointRows

_LEVELS = (4, 3, 2, 1)  # in the decoder's order


class UNetSettings(VoxelBackboneSettings):
    """The keys of UNetV2."""

    return_encoded_tensor: bool = True
    """Whether the encoder ends in the layer that a bird's-eye map is made from."""


@register("BACKBONE_3D")
class UNetV2(VoxelBackBone8x):
    """VoxelBackBone8x, and a decoder that goes back up to the input's voxels (Part-A2; Shi et al., 2020).

    Besides what the encoder gives, it gives the voxels' centres as `point_coords`, `[V, 4]`, and their features as
    `point_features`, `[V, NUM_FILTERS[0]]`.
    """

    Settings = UNetSettings

    def __init__(self, settings: UNetSettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        widths = dict(zip(reversed(_LEVELS), settings.num_filters, strict=True))
        self.layout = self.layout.replace(keypoint_channels=(widths[1], widths[1]), point_key="point_coords")
        self.gives = (*self.gives, "point_coords", "point_features")
        if not settings.return_encoded_tensor:
            self.conv_out = None
            self.gives = tuple(key for key in self.gives if not key.startswith("encoded_spconv_tensor"))

        # The layers' names and their order are checkpoint keys.
        for level in _LEVELS:
            width = widths[level]
            self.add_module(f"conv_up_t{level}", submanifold_unit(3, width, residual=True, bias=False))
            self.add_module(f"conv_up_m{level}", sparse_block(sparse.SubMConv3d(2 * width, width, 3, bias=False)))
            if level > 1:
                key = f"level {level}"
                self.get_submodule(f"conv{level}.0.0").indice_key = key  # type: ignore[assignment]
                enlarge = sparse.SparseInverseConv3d(width, widths[level - 1], 3, key, bias=False)
                self.add_module(f"inv_conv{level}", sparse_block(enlarge))
        self.conv5 = sparse.SparseSequential(submanifold_unit(3, widths[1], residual=False, bias=False))

    def forward(self, batch: Batch) -> Batch:
        batch = super().forward(batch)
        stages = batch["multi_scale_3d_features"]
        x = stages["x_conv4"]
        for level in _LEVELS:
            x = self._merge(level, x, stages[f"x_conv{level}"])
            x = self.get_submodule(f"inv_conv{level}" if level > 1 else "conv5")(x)
        centres = voxel_centres(x, self.layout.grid, stride=1)
        batch["point_coords"] = PointRows(centres, x.indices[:, 0], x.batch_size).coords
        batch["point_features"] = x.features
        return batch

    def _merge(
        self, level: int, below: sparse.SparseConvTensor, beside: sparse.SparseConvTensor
    ) -> sparse.SparseConvTensor:
        """Join what comes from the coarser level with the encoder's output at this one. Both have the same rows."""
        lateral = self.get_submodule(f"conv_up_t{level}")(beside)
        joined = torch.cat([below.features, lateral.features], dim=1)
        merged = self.get_submodule(f"conv_up_m{level}")(lateral.replace_feature(joined))
        shortcut = joined[:, 0::2] + joined[:, 1::2]
        return merged.replace_feature(merged.features + shortcut)
