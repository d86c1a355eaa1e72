"""The Swin transformer, as detectors use it. The names of its layers are the keys of OpenPCDet's checkpoints."""

from collections import OrderedDict
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pcdet.models.component import register
from pcdet.models.image_backbones.base import ImageBackbone, ImageBackboneSettings
from pcdet.models.image_backbones.swin_weights import convert_swin
from pcdet.models.layers.window_attention import ShiftedWindows, WindowAttention, padded_to_multiple
from pcdet.models.layout import Layout

Rate = Annotated[float, Field(ge=0, lt=1)]
_PATCH = 4  # pixels along each side


class SwinSettings(ImageBackboneSettings):
    """The keys of SwinTransformer. The defaults are those of Swin-T."""

    inert_keys = ("CONVERT_WEIGHTS",)  # the names in a file show whose they are

    embed_dims: PositiveInt = 96
    """The width of the first stage. Each later one doubles it."""
    depths: tuple[PositiveInt, ...] = (2, 2, 6, 2)
    """The number of blocks in each stage."""
    num_heads: tuple[PositiveInt, ...] = (3, 6, 12, 24)
    """The number of attention heads in each stage."""
    window_size: int = Field(default=7, ge=2)
    """The tokens along each side of a window."""
    mlp_ratio: PositiveFloat = 4
    """How many times as wide as a block its hidden layer is."""
    drop_rate: Rate = 0
    """The dropout after the embedding, and after a block's linear layers."""
    attn_drop_rate: Rate = 0
    """The dropout of the attention weights."""
    drop_path_rate: Rate = 0.1
    """The chance that training skips a branch of the last block for an image. It rises evenly from 0 at the first."""
    patch_norm: Literal[True] = True
    """The embedding is always normalised."""
    with_cp: bool = False
    """Whether each block is always computed again in backward. The guard does that by itself once memory is short."""

    @model_validator(mode="after")
    def _check_heads(self) -> "SwinSettings":
        if len(self.num_heads) != len(self.depths):
            raise ValueError("DEPTHS and NUM_HEADS need one entry for each stage")
        if any((self.embed_dims << stage) % heads for stage, heads in enumerate(self.num_heads)):
            raise ValueError("each stage's width must be a multiple of its NUM_HEADS")
        return self


class PatchEmbedding(nn.Module):
    """Makes a token of each 4 x 4 pixels: `[N, 3, H, W]` -> `[N, H / 4, W / 4, C]`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(3, channels, _PATCH, stride=_PATCH)
        self.norm = nn.LayerNorm(channels)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        images = functional.pad(images, (0, -width % _PATCH, 0, -height % _PATCH))
        return self.norm(self.projection(images).permute(0, 2, 3, 1))


class PatchMerging(nn.Module):
    """Makes one token of each 2 x 2: `[N, h, w, C]` -> `[N, h / 2, w / 2, 2 C]`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * channels)
        self.reduction = nn.Linear(4 * channels, 2 * channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = padded_to_multiple(x, 2).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))  # [N, y, dy, x, dx, C]
        stacked = x.permute(0, 1, 3, 5, 2, 4).flatten(3)  # as channel 4 c + 2 dy + dx
        return self.reduction(self.norm(stacked))


class SwinBlock(nn.Module):
    """Attention within windows and then an MLP, each added to its input. It keeps the shape `[N, h, w, C]`."""

    is_stage = True  # the guard may compute it again in backward

    def __init__(self, channels: int, heads: int, shifted: bool, drop_path: float, settings: SwinSettings) -> None:
        super().__init__()
        self.drop_path = drop_path
        hidden = int(settings.mlp_ratio * channels)
        dropout = settings.drop_rate
        attention = WindowAttention(channels, heads, settings.window_size, settings.attn_drop_rate, dropout)
        widening = nn.Sequential(nn.Linear(channels, hidden), nn.GELU(), nn.Dropout(dropout))
        mlp = nn.Sequential(widening, nn.Linear(hidden, channels), nn.Dropout(dropout))

        self.norm1 = nn.LayerNorm(channels)
        self.attn = ShiftedWindows(attention, shifted)
        self.norm2 = nn.LayerNorm(channels)
        self.ffn = nn.Sequential(OrderedDict(layers=mlp))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self._dropped_for_some(self.attn(self.norm1(x)))
        return x + self._dropped_for_some(self.ffn(self.norm2(x)))

    def _dropped_for_some(self, branch: Tensor) -> Tensor:
        if not self.training or self.drop_path == 0:
            return branch
        return branch * functional.dropout(branch.new_ones(len(branch), 1, 1, 1), self.drop_path)


class SwinStage(nn.Module):
    """The blocks of one resolution, and the `downsample` that leads to the next."""

    def __init__(self, blocks: list[SwinBlock], downsample: nn.Module, always_recomputes: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.downsample = downsample
        self.always_recomputes = always_recomputes

    def forward(self, x: Tensor) -> Tensor:
        """Run the blocks alone."""
        for block in self.blocks:
            if self.always_recomputes and self.training:
                x = checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        return x


@register("IMAGE_BACKBONE")
class SwinTransformer(ImageBackbone):
    """Encodes images with attention inside small windows, so that its cost follows the pixels (Liu et al., 2021).

    Every other block shifts the windows by half, which connects them. It reads `camera_images`, and gives
    `image_features`. Unlike the classifier, it takes images of any size, and normalises each output.
    """

    Settings = SwinSettings

    def __init__(self, settings: SwinSettings, layout: Layout) -> None:
        widths = [settings.embed_dims << stage for stage in range(len(settings.depths))]
        super().__init__(settings, layout, widths)
        self.patch_embed = PatchEmbedding(widths[0])
        self.dropout = nn.Dropout(settings.drop_rate)

        drop_paths = iter(torch.linspace(0, settings.drop_path_rate, sum(settings.depths), device="cpu").tolist())
        self.stages = nn.ModuleList()
        for width, depth, heads in zip(widths, settings.depths, settings.num_heads, strict=True):
            blocks = [SwinBlock(width, heads, number % 2 == 1, next(drop_paths), settings) for number in range(depth)]
            downsample: nn.Module = nn.Identity()
            if width < widths[-1]:
                downsample = PatchMerging(width)
            self.stages.append(SwinStage(blocks, downsample, settings.with_cp))
        for stage in settings.out_indices:
            self.add_module(f"norm{stage}", nn.LayerNorm(widths[stage]))

        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        self._window_size = settings.window_size
        self.freeze()

    def extract(self, images: Tensor) -> list[Tensor]:
        x = self.dropout(self.patch_embed(images))
        maps = []
        for number, stage in enumerate(self.stages):
            x = stage(x)
            if number in self.settings.out_indices:
                normalised = self.get_submodule(f"norm{number}")(x)
                maps.append(normalised.permute(0, 3, 1, 2).contiguous())
            x = stage.get_submodule("downsample")(x)
        return maps

    def parts(self) -> list[nn.Module]:
        parts: list[nn.Module] = [nn.ModuleList([self.patch_embed, self.dropout])]
        for number, stage in enumerate(self.stages):
            parts.append(nn.ModuleList([stage, getattr(self, f"norm{number}", nn.Identity())]))
        return parts

    def in_our_names(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return convert_swin(weights, self._window_size)

    def may_lack(self, key: str) -> bool:
        """A classifier normalises only its last map, and the index of positions follows from the window's size."""
        return key.startswith("norm") or key.endswith("relative_position_index")
