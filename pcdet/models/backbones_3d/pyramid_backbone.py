"""A sparse 3D feature pyramid, whose weights fit any range."""

import itertools

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers.blocks import sparse_block
from pcdet.models.layout import Layout
from pcdet.ops.transfers import constant

_NORM = {"eps": 1e-3, "momentum": 0.05}  # a short run's statistics must keep up with its weights
_GEOMETRY_CHANNELS = 5
_VOXEL_CHANNELS = 16
_OUTPUT_LEVEL = 1  # counted from 0, at stride 2


@register("BACKBONE_3D")
class SparsePyramid(Component):
    """Goes down through sparse levels for a wide view, and back up to stride 4 (after FPN; Lin et al., 2017).

    Its strided layers have kernels of 2, so no level has more cells than hold a point. A voxel is described by where
    its points lie within it, and by its bearing from the origin, which says which side of an object is hidden. Nothing
    tells where the ground is, or how large the grid is, so its weights serve any range and any voxel size.

    It reads `voxel_features`, `[V, C]`, which begin with the mean x, y and z, and gives `pyramid_features`, a sparse
    tensor with `NUM_FILTERS[1]` channels, at stride 4 along all three axes.
    """

    class Settings(config.Settings):
        """The keys of SparsePyramid."""

        num_filters: tuple[PositiveInt, ...] = Field(default=(32, 64, 96, 96), min_length=2, max_length=6)
        """The width of each level, from stride 2 on."""
        layer_nums: tuple[PositiveInt, ...] = (1, 2, 2, 2)
        """The submanifold layers of each level on the way down. On the way up each has one."""

        @model_validator(mode="after")
        def _one_entry_per_level(self) -> "SparsePyramid.Settings":
            if len(self.num_filters) != len(self.layer_nums):
                raise ValueError("NUM_FILTERS and LAYER_NUMS need one entry for each level")
            return self

    needs = ("voxel_features",)
    gives = ("pyramid_features",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        widths = settings.num_filters
        super().__init__(layout.replace(channels=widths[_OUTPUT_LEVEL], stride=2 << _OUTPUT_LEVEL))
        if layout.channels != layout.point_channels:
            problem = "MODEL.BACKBONE_3D: SparsePyramid needs each voxel's mean point"
            raise ConfigError(problem, fix="set MODEL.VFE.NAME to MeanVFE")
        coarsest = 1 << len(widths)
        self._shape = [-(-cells // coarsest) * coarsest for cells in reversed(layout.grid.cells)]

        self.geometry = nn.Linear(_GEOMETRY_CHANNELS, _VOXEL_CHANNELS)
        # A layer of their own that starts at zero, so that weights which were trained without them still fit.
        self.features = None
        if layout.channels > 3:
            self.features = nn.Linear(layout.channels - 3, _VOXEL_CHANNELS, bias=False)
            nn.init.zeros_(self.features.weight)

        self.down = nn.ModuleList()
        for level, (finer, width) in enumerate(itertools.pairwise((_VOXEL_CHANNELS, *widths))):
            strided = sparse.SparseConv3d(finer, width, 2, stride=2, bias=False, indice_key=f"level{level}")
            self.down.append(
                sparse.SparseSequential(sparse_block(strided, _NORM), _Layers(width, settings.layer_nums[level]))
            )
        self.up = nn.ModuleList()
        self.merge = nn.ModuleList()
        for level in range(len(widths) - 1, _OUTPUT_LEVEL, -1):
            inverse = sparse.SparseInverseConv3d(widths[level], widths[level - 1], 2, f"level{level}", bias=False)
            self.up.append(sparse_block(inverse, _NORM))
            self.merge.append(_Layers(widths[level - 1], 1))

    def forward(self, batch: Batch) -> Batch:
        coords = batch["voxel_coords"].int()
        features = self._embed(batch["voxel_features"], coords)
        x = sparse.SparseConvTensor(features, coords, self._shape, batch["batch_size"])
        levels = []
        for down in self.down:
            x = down(x)
            levels.append(x)
        for up, merge, finer in zip(self.up, self.merge, reversed(levels[:-1]), strict=False):
            x = merge(finer.replace_feature(finer.features + up(x).features))
        batch["pyramid_features"] = x
        return batch

    def _embed(self, means: Tensor, coords: Tensor) -> Tensor:
        """`[V, 16]`, from each voxel's mean point `[V, C]` and its `coords: [V, 4]`, which are frame, z, y and x."""
        grid = self.layout.grid
        xyz = means[:, :3]
        in_cells = (xyz - constant(grid.point_range[:3], like=xyz)) / constant(grid.voxel_size, like=xyz)
        within_voxel = 2 * (in_cells - coords[:, 1:].flip(1)) - 1
        bearing = xyz[:, :2] / xyz[:, :2].norm(dim=1, keepdim=True).clamp(min=grid.voxel_size[0])
        features: Tensor = self.geometry(torch.cat([within_voxel, bearing], dim=1))
        if self.features is not None:
            features = features + self.features(means[:, 3:])
        return features.relu()


class _Layers(sparse.SparseModule):
    """Submanifold blocks, each of which adds to its input."""

    def __init__(self, channels: int, count: int) -> None:
        super().__init__()
        convolutions = [sparse.SubMConv3d(channels, channels, 3, bias=False) for _ in range(count)]
        self.blocks = nn.ModuleList(sparse_block(conv, _NORM) for conv in convolutions)

    def forward(self, x: sparse.SparseConvTensor) -> sparse.SparseConvTensor:
        for block in self.blocks:
            x = x.replace_feature(x.features + block(x).features)
        return x
