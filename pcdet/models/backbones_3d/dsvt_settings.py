"""DSVT's keys, most of which its authors spell in lower case. Sizes and shifts are along x, y and z, in cells."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pcdet.config.settings import LowerCaseSettings
from pcdet.models.layers.set_attention import REDUCTION_HEADS, Reduction
from pcdet.models.postprocess.settings import Fraction

Size = tuple[PositiveInt, PositiveInt, PositiveInt]
Shift = tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]
SetInfo = tuple[tuple[PositiveInt, PositiveInt], ...]


class WindowSettings(LowerCaseSettings):
    """How DSVT tiles the grid. Each stage has two partitions into windows, which its blocks take in turn."""

    sparse_shape: Size | None = None
    """The grid's cells. They follow from the range and the voxel size, and only z is checked."""
    downsample_stride: tuple[Size, ...] = ()
    """For each stage after the first, the cells of the one before that it merges into one."""
    window_shape: tuple[Size, ...] = Field(min_length=1)
    """For each stage, the windows of its first partition."""
    hybrid_factor: Size = (2, 2, 1)
    """How many times larger the windows of the second partition are."""
    shifts_list: tuple[tuple[Shift, Shift], ...]
    """For each stage, how far each partition is shifted."""
    normalize_pos: bool = False
    """Whether a voxel's place in its window is scaled to run from -pi to pi."""
    d_model: tuple[PositiveInt, ...] | None = None
    """A copy of the backbone's key. It is checked if present."""
    set_info: SetInfo | None = None
    """Likewise."""


class DSVTSettings(LowerCaseSettings):
    """The keys of DSVT. Each list has an entry for each stage."""

    inert_keys = ("output_shape",)  # OpenPCDet does not read it either

    input_layer: WindowSettings = Field(alias="INPUT_LAYER")
    """The windows."""
    block_name: tuple[Literal["DSVTBlock"], ...] = ()
    """There is only one kind of block."""
    set_info: SetInfo
    """The voxels in a set, and the number of blocks."""
    d_model: tuple[PositiveInt, ...]
    """The width. The first is the VFE's."""
    nhead: tuple[PositiveInt, ...]
    """The attention's heads."""
    dim_feedforward: tuple[PositiveInt, ...]
    """The width within the feed-forward networks."""
    dropout: Fraction = 0.0
    """The dropout on the attention's weights."""
    activation: Literal["gelu", "relu"] = "gelu"
    """The feed-forward networks' activation."""
    reduction_type: Reduction = "attention"
    """How the voxels of one stage are merged into those of the next. Only `linear` can change the width."""
    conv_out_channel: PositiveInt | None = None
    """The last stage's width. It is checked if present."""
    use_checkpoint: bool = Field(default=False, alias="USE_CHECKPOINT")
    """Whether each block runs again in backward, to save memory."""

    @model_validator(mode="after")
    def _stages_agree(self) -> "DSVTSettings":
        windows = self.input_layer
        lists = (self.set_info, self.d_model, self.nhead, self.dim_feedforward, windows.shifts_list)
        stages = len(windows.window_shape)
        if any(len(values) != stages for values in lists) or len(windows.downsample_stride) != stages - 1:
            raise ValueError("each list needs an entry for each window_shape, and downsample_stride one fewer")
        if windows.d_model not in (None, self.d_model) or windows.set_info not in (None, self.set_info):
            raise ValueError("INPUT_LAYER has another d_model or set_info; remove them there")
        if any(x != y for x, y, _ in windows.downsample_stride):
            raise ValueError("a downsample_stride must be the same along x and y")
        return self

    @model_validator(mode="after")
    def _widths_agree(self) -> "DSVTSettings":
        if any(width % heads for width, heads in zip(self.d_model, self.nhead, strict=True)):
            raise ValueError("each d_model must be a multiple of its nhead")
        if self.reduction_type != "linear" and len(set(self.d_model)) > 1:
            raise ValueError("d_model can change between stages only with reduction_type: linear")
        if self.reduction_type == "attention" and len(self.d_model) > 1 and self.d_model[0] % REDUCTION_HEADS:
            raise ValueError(f"d_model must be a multiple of the {REDUCTION_HEADS} heads of reduction_type: attention")
        if self.conv_out_channel not in (None, self.d_model[-1]):
            raise ValueError("conv_out_channel must be the last d_model; remove it")
        return self
