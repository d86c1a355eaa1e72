"""DSVT, a transformer on the voxels that needs no sparse convolution."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pcdet.errors import ConfigError
from pcdet.models.backbones_3d.dsvt_settings import DSVTSettings
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers import set_attention
from pcdet.models.layers.window_sets import Cells, Partition, Sets
from pcdet.models.layout import Layout
from pcdet.ops.transfers import constant
from pcdet.ops.window import opens_run

_TURN = 2 * 3.1415  # as its authors round it


class _Stage(NamedTuple):
    """A stage's grid, and the window and the shift of each of its two partitions."""

    grid: Cells
    windows: tuple[Cells, ...]
    shifts: tuple[Cells, ...]

    @property
    def axes(self) -> int:
        """A grid of pillars has no z to embed."""
        return 3 if self.grid[2] > 1 else 2


@register("BACKBONE_3D")
class DSVT(Component):
    """Encodes voxels by attention within windows (Dynamic Sparse Voxel Transformer; Wang et al., 2023).

    A window's voxels are cut into sets of one size, so that torch's fused attention serves all of them at once. The
    cut turns from layer to layer, and the windows move from block to block. With several stages, each merges the
    voxels of the one before, usually along z. A stage reads the device once.

    It reads `voxel_features`, `[V, C]`, with their `voxel_coords`. It gives the last stage's under the same keys, and
    the features as `pillar_features` too.
    """

    Settings = DSVTSettings
    needs = ("voxel_features", "voxel_coords")
    gives = ("voxel_features", "voxel_coords", "pillar_features")

    def __init__(self, settings: DSVTSettings, layout: Layout) -> None:
        strides = settings.input_layer.downsample_stride
        stride = math.prod(x for x, _, _ in strides)
        depth_for = partial(_cells_after, stride=math.prod(z for _, _, z in strides))
        output = layout.replace(channels=settings.d_model[-1], stride=stride, multiple=stride, depth_for=depth_for)
        super().__init__(output)
        self.settings = settings
        self._stages = _stages(settings, layout)

        self.input_layer = nn.ModuleDict({"posembed_layers": nn.ModuleList()})
        for number in range(len(self._stages)):
            self._add_stage(number)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)

    def _add_stage(self, number: int) -> None:
        """The layers' names and their order are checkpoint keys."""
        settings = self.settings
        width = settings.d_model[number]
        _, block_count = settings.set_info[number]

        def attention() -> set_attention.SetAttention:
            sizes = (width, settings.nhead[number], settings.dim_feedforward[number])
            return set_attention.SetAttention(*sizes, settings.dropout, settings.activation)

        def embeddings() -> nn.ModuleList:
            return nn.ModuleList(set_attention.PositionEmbedding(self._stages[number].axes, width) for _ in range(2))

        self._layers("input_layer.posembed_layers").append(nn.ModuleList(embeddings() for _ in range(block_count)))
        blocks = [set_attention.SetBlock(attention(), attention()) for _ in range(block_count)]
        self.add_module(f"stage_{number}", nn.ModuleList(blocks))
        self.add_module(f"residual_norm_stage_{number}", nn.ModuleList(nn.LayerNorm(width) for _ in blocks))
        if number + 1 < len(self._stages):
            self.add_module(f"stage_{number}_reduction", _reduction(settings, number))

    def _layers(self, name: str) -> nn.ModuleList:
        layers = self.get_submodule(name)
        assert isinstance(layers, nn.ModuleList)
        return layers

    def forward(self, batch: Batch) -> Batch:
        x = batch["voxel_features"]
        coords = batch["voxel_coords"].long()
        frames = coords[:, 0]
        cells = coords[:, 1:].flip(1)
        strides = self.settings.input_layer.downsample_stride
        for number, (grid, windows, shifts) in enumerate(self._stages):
            set_size, _ = self.settings.set_info[number]
            partitions = [Partition(frames, cells, grid, *own, set_size) for own in zip(windows, shifts, strict=True)]
            counts = [partition.set_count for partition in partitions]
            merge = None
            if number < len(strides):
                merge = _Merge(frames, cells, self._stages[number + 1].grid, strides[number])
                counts.append(merge.voxel_count)
            first_count, second_count, *voxel_counts = torch.stack(counts).tolist()

            sets = [partitions[0].sets(first_count), partitions[1].sets(second_count)]
            x = self._run_blocks(number, x, partitions, sets)
            if merge:
                frames, cells, slots = merge.gather(x, *voxel_counts)
                x = self.get_submodule(f"stage_{number}_reduction")(slots)

        batch["voxel_features"] = batch["pillar_features"] = x
        batch["voxel_coords"] = torch.cat([frames[:, None], cells.flip(1)], dim=1).int()
        return batch

    def _run_blocks(self, number: int, x: Tensor, partitions: list[Partition], sets: list[tuple[Sets, Sets]]) -> Tensor:
        """One stage's blocks. The partitions alternate from block to block, across the stages too.

        Checkpoints rely on a quirk: a layer takes the embedding of the partition with its own number, 0 or 1, whichever
        partition its sets come from.
        """
        stage = self._stages[number]
        positions = [
            self._positions(own.inner, window, stage.axes)
            for own, window in zip(partitions, stage.windows, strict=True)
        ]
        blocks_before = sum(count for _, count in self.settings.set_info[:number])
        norms = self._layers(f"residual_norm_stage_{number}")
        for index, block in enumerate(self._layers(f"stage_{number}")):
            embedders = self._layers(f"input_layer.posembed_layers.{number}.{index}")
            embeddings = [embed(own) for embed, own in zip(embedders, positions, strict=True)]
            run: Callable[..., Tensor] = block
            if self.settings.use_checkpoint and torch.is_grad_enabled():
                run = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=self.settings.dropout > 0)
            x = norms[index](run(x, embeddings, sets[(blocks_before + index) % 2]) + x)
        return x

    def _positions(self, inner: Tensor, window: Cells, axes: int) -> Tensor:
        """`[V, axes]`: the voxels' places, counted from the middle of their windows."""
        places = inner[:, :axes].to(next(self.parameters()).dtype)
        size = constant(window[:axes], like=places)
        if self.settings.input_layer.normalize_pos:
            return (places - size / 2) / size * _TURN
        return places - size / 2


class _Merge:
    """Which voxels share a cell of the next stage's `grid`, which is coarser by `stride`.

    Attributes:
        voxel_count: A scalar on the device: the voxels of the next stage. `gather` needs its value.
    """

    def __init__(self, frames: Tensor, cells: Tensor, grid: Cells, stride: Cells) -> None:
        self._slot_count = math.prod(stride)
        steps = constant(stride, like=cells)
        self._coords = torch.cat([frames[:, None], cells // steps], dim=1)
        frame, x, y, z = self._coords.unbind(1)
        keys, order = (((frame * grid[0] + x) * grid[1] + y) * grid[2] + z).sort()
        opens_voxel = opens_run(keys)
        self.voxel_count = opens_voxel.sum()
        self._targets = torch.empty_like(order).scatter_(0, order, opens_voxel.cumsum(0) - 1)
        x, y, z = (cells % steps).unbind(1)
        self._slots = (x * stride[1] + y) * stride[2] + z

    def gather(self, features: Tensor, voxel_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The next stage's frames `[V]` and cells `[V, 3]`, and the features in their slots, `[V, slots, C]`."""
        coords = self._coords.new_empty(voxel_count, 4).index_copy_(0, self._targets, self._coords)
        slots = features.new_zeros(voxel_count * self._slot_count, features.shape[1])
        slots = slots.index_copy(0, self._targets * self._slot_count + self._slots, features)
        return coords[:, 0], coords[:, 1:], slots.unflatten(0, (voxel_count, self._slot_count))


def _stages(settings: DSVTSettings, layout: Layout) -> list[_Stage]:
    """Each stage's geometry, once the config is known to fit the input."""
    tiling = settings.input_layer
    if settings.d_model[0] != layout.channels:
        problem = f"MODEL.BACKBONE_3D.d_model starts with {settings.d_model[0]}, but the VFE gives {layout.channels}"
        raise ConfigError(problem, fix="make it the last of MODEL.VFE.NUM_FILTERS")
    grid = (*layout.grid.cells[:2], layout.depth)
    if tiling.sparse_shape and tiling.sparse_shape[2] != grid[2]:
        problem = f"MODEL.BACKBONE_3D.INPUT_LAYER.sparse_shape is {tiling.sparse_shape[2]} high, but the grid {grid[2]}"
        raise ConfigError(problem, fix="remove the key, or change VOXEL_SIZE")

    stages = []
    strides = ((1, 1, 1), *tiling.downsample_stride)
    for stride, window, shifts in zip(strides, tiling.window_shape, tiling.shifts_list, strict=True):
        grid = (_cells_after(grid[0], stride[0]), _cells_after(grid[1], stride[1]), _cells_after(grid[2], stride[2]))
        factor = tiling.hybrid_factor
        windows = (window, (window[0] * factor[0], window[1] * factor[1], window[2] * factor[2]))
        # A window that is as high as the grid is not shifted along z.
        own_shifts = tuple((x, y, z * (own[2] != grid[2])) for (x, y, z), own in zip(shifts, windows, strict=True))
        stages.append(_Stage(grid, windows, own_shifts))
    return stages


def _cells_after(cells: int, stride: int) -> int:
    return math.ceil(cells / stride)


def _reduction(settings: DSVTSettings, stage: int) -> nn.Module:
    """The layer between a stage and the next."""
    width = settings.d_model[stage]
    slots = math.prod(settings.input_layer.downsample_stride[stage])
    if settings.reduction_type == "attention":
        return set_attention.AttentionReduction(width, slots)
    if settings.reduction_type == "linear":
        return set_attention.LinearReduction(width, slots, settings.d_model[stage + 1])
    return set_attention.MaxReduction()
