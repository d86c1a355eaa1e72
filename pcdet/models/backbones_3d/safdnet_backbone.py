"""SAFDNet's backbone, which stays sparse and spreads its features only around objects."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from pcdet import sparse
from pcdet.errors import ConfigError
from pcdet.models.backbones_3d.hednet_backbone import STRIDE, Levels, SparseTrunk, SparseTrunkSettings, check_levels
from pcdet.models.backbones_3d.voxelnext_backbone import sum_into_map
from pcdet.models.batch import Batch
from pcdet.models.component import PointHead, register
from pcdet.models.layers.blocks import kaiming_, sparse_block
from pcdet.models.layers.encoder_decoder import SparseEncoderDecoder, residual_units
from pcdet.models.layout import Layout
from pcdet.models.map_to_bev.height_compression import fitting_depths
from pcdet.models.point_rows import PointRows
from pcdet.models.postprocess.settings import Fraction
from pcdet.models.targets.losses import PRIOR_LOGIT, heatmap_focal_loss, label_boxes
from pcdet.models.targets.points import holding_boxes
from pcdet.ops.transfers import constant
from pcdet.sparse.coordinates import Coordinates

_STEM_UNITS = {32: 2, 64: 4}  # by width


@register("BACKBONE_3D")
class SparseHEDNet(SparseTrunk, PointHead):
    """Encodes voxels into a sparse bird's-eye map that covers the objects' centres (SAFDNet; Zhang et al., 2024).

    After HEDNet's sparse part, a classifier guesses which sites lie on large objects and which on small ones. Each site
    then activates the cells around it, the more the larger its object. That is the adaptive feature diffusion (AFD).

    It reads `voxel_features`, `[V, C]`, and gives `encoded_spconv_tensor`, with two axes at stride 8.
    """

    class Settings(SparseTrunkSettings):
        """The keys of SparseHEDNet. The lists with AFD describe the levels of the 2D encoder-decoders."""

        afd: Literal[True] = True
        """The features are always diffused."""
        afd_feature_dim: PositiveInt = 128
        """The width of the 2D map."""
        afd_num_layers: PositiveInt = 1
        """How many encoder-decoders follow the diffusion."""
        afd_num_sbb: Levels = Field(default=(8, 4, 4), min_length=1)
        """The residual units of each level."""
        afd_down_stride: Levels = (1, 2, 2)
        """The stride from the level before. The first must be 1."""
        afd_down_kernel_size: Levels = (3, 3, 3)
        """The kernel size of that strided layer."""
        group_class_names: tuple[tuple[str, ...], ...] = Field(min_length=1)
        """The groups of classes that the classifier tells apart, by their size."""
        pooling_kernel_sizes: tuple[PositiveInt, ...] = Field(alias="GREOUP_POOLING_KERNEL_SIZE")
        """The odd side, in cells, of the square that a site activates: for each group, and then for the background.
        The key has its authors' spelling."""
        fg_threshold: Fraction = 0.4
        """A site belongs to each group whose score is above this."""
        featmap_stride: Literal[8] = 8
        """The voxels in a cell of the map, along x and y."""
        detach_feature: bool = True
        """Whether the classifier's gradient is kept from the layers before it."""

        @model_validator(mode="after")
        def _consistent(self) -> "SparseHEDNet.Settings":
            check_levels("AFD", self.afd_down_stride, self.afd_num_sbb, self.afd_down_kernel_size)
            sizes = self.pooling_kernel_sizes
            if len(sizes) != len(self.group_class_names) + 1 or not all(size % 2 for size in sizes):
                raise ValueError("GREOUP_POOLING_KERNEL_SIZE needs an odd size for each group, and one more")
            return self

    gives = ("encoded_spconv_tensor", "encoded_spconv_tensor_stride", "foreground_logits")

    def __init__(self, settings: Settings, layout: Layout) -> None:
        width = settings.afd_feature_dim
        super().__init__(settings, layout, lambda stem: residual_units(3, stem, _STEM_UNITS[stem]), width)
        self.layout = self.layout.replace(depths=fitting_depths(self.layout, None))
        self.settings = settings
        self._group_labels = _labels_by_group(settings.group_class_names, layout.class_names)

        self.cls_conv = sparse_block(sparse.SubMConv2d(width, width, 3, bias=False))
        classifier = sparse.SubMConv2d(width, len(self._group_labels), 1)
        self.cls_conv.add(classifier)
        kaiming_(self.cls_conv)
        nn.init.constant_(classifier.get_parameter("bias"), PRIOR_LOGIT)
        levels = (settings.afd_num_sbb, settings.afd_down_stride, settings.afd_down_kernel_size)
        self.afd_layers = nn.ModuleList(SparseEncoderDecoder(2, width, *levels) for _ in range(settings.afd_num_layers))

    def forward(self, batch: Batch) -> Batch:
        x = sum_into_map({1: self.encode(batch)})
        seen = x.replace_feature(x.features.detach()) if self.settings.detach_feature else x
        logits = self.cls_conv(seen)
        x = self._diffuse(x, logits.features.sigmoid() > self.settings.fg_threshold)
        for layer in self.afd_layers:
            x = layer(x)
        batch["foreground_logits"] = logits
        batch["encoded_spconv_tensor"] = x
        batch["encoded_spconv_tensor_stride"] = STRIDE
        return batch

    def _diffuse(self, x: sparse.SparseConvTensor, in_group: Tensor) -> sparse.SparseConvTensor:
        """Add sites of zeros around each of the map's, by the groups `[sites, groups]` that it belongs to.

        The new sites are found on a dense map of marks, which is tiny beside the features. That takes one host read.
        """
        keys = x._sites().keys
        marks = torch.cat([in_group, ~in_group.any(1, keepdim=True)], dim=1).T.float()
        maps = marks.new_zeros(len(marks), x.batch_size * x.spatial_size).index_copy_(1, keys, marks)
        covered = []
        for group_map, size in zip(maps, self.settings.pooling_kernel_sizes, strict=True):
            covered.append(functional.max_pool2d(group_map.view(x.batch_size, *x.spatial_shape), size, 1, size // 2))
        new_keys = torch.stack(covered).amax(0).flatten().nonzero()[:, 0]

        features = x.features.new_zeros(len(new_keys), x.features.shape[1])
        features = features.index_copy(0, torch.searchsorted(new_keys, keys), x.features)
        return sparse.SparseConvTensor._on(features, Coordinates(new_keys, tuple(x.spatial_shape), x.batch_size))

    def targets(self, logits: sparse.SparseConvTensor, gt_boxes: Tensor) -> Tensor:
        """`[sites, groups]` bool: whether a site's centre lies in the footprint of a box of each group."""
        grid = self.layout.grid
        cells = logits.indices[:, 1:].flip(1).float() + 0.5
        xy = cells * STRIDE * constant(grid.voxel_size[:2], like=cells) + constant(grid.point_range[:2], like=cells)
        centres = PointRows(functional.pad(xy, (0, 1)), logits.indices[:, 0].long(), logits.batch_size)
        on_the_ground = label_boxes(gt_boxes, 7).clone()
        on_the_ground[..., 2] = 0
        columns = []
        for labels in self._group_labels:
            is_in_group = (on_the_ground[..., -1:] == constant(labels, like=on_the_ground)).any(2)
            columns.append(holding_boxes(centres, on_the_ground, is_in_group) >= 0)
        return torch.stack(columns, dim=1)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """For each group, the classifier's focal loss for each site on an object."""
        logits = batch["foreground_logits"]
        features = logits.features.to(torch.promote_types(logits.features.dtype, torch.float32))
        targets = self.targets(logits, batch["gt_boxes"]).to(features.dtype)
        losses = heatmap_focal_loss(features, targets).sum(0) / targets.sum(0).clamp(min=1)
        return {f"afd_cls_loss_{group}": loss for group, loss in enumerate(losses.unbind())}


def _labels_by_group(groups: tuple[tuple[str, ...], ...], class_names: tuple[str, ...]) -> list[list[int]]:
    """Each group's classes, counted from 1. A group may list classes that are not in use, but not only such."""
    labels = [[class_names.index(name) + 1 for name in group if name in class_names] for group in groups]
    if not all(labels):
        problem = f"MODEL.BACKBONE_3D.GROUP_CLASS_NAMES has a group with none of CLASS_NAMES {list(class_names)}"
        raise ConfigError(problem, fix="group your classes by their size, with a GREOUP_POOLING_KERNEL_SIZE for each")
    return labels
