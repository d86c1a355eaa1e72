"""Converts a Swin transformer's weights from Microsoft's, timm's and torchvision's forms to the one of detectors."""

import math
import re

from torch import Tensor
from torch.nn import functional

from pcdet.models.image_backbones.base import below_prefix

_OUR_FIRST_KEY = "patch_embed.projection.weight"
_FIRST_KEYS = (_OUR_FIRST_KEY, "patch_embed.proj.weight", "features.0.0.weight")
_DERIVED = ("relative_position_index", "attn_mask")
_RENAMES = {
    r"^(patch_embed\.proj|features\.0\.0)\.": "patch_embed.projection.",
    r"^features\.0\.2\.": "patch_embed.norm.",
    r"^layers\.": "stages.",
    r"\.attn\.": ".attn.w_msa.",
    r"\.mlp\.(fc1|0)\.": ".ffn.layers.0.0.",
    r"\.mlp\.(fc2|3)\.": ".ffn.layers.1.",
    r"^norm\.": "norm3.",
}


def convert_swin(weights: dict[str, Tensor], window_size: int) -> dict[str, Tensor]:
    """The backbone's tensors of a file, under our names, with bias tables for windows of `window_size`."""
    weights = below_prefix(weights, _FIRST_KEYS)
    weights = {key: value for key, value in weights.items() if not key.endswith(_DERIVED)}
    if _OUR_FIRST_KEY not in weights:
        merges_first = "layers.0.downsample.norm.weight" not in weights  # since timm 0.9
        weights = {_our_name(key, merges_first): value for key, value in weights.items()}
        weights |= {key: _by_channel(value) for key, value in weights.items() if ".downsample." in key}
    tables = [key for key in weights if key.endswith("relative_position_bias_table")]
    return weights | {key: _resized_table(weights[key], window_size) for key in tables}


def _our_name(key: str, merges_first: bool) -> str:
    if match := re.match(r"features\.([1-9])\.", key):  # torchvision alternates stages and merges
        stage, is_merge = divmod(int(match[1]) - 1, 2)
        part = ("blocks", "downsample")[is_merge]
        key = f"stages.{stage}.{part}.{key[match.end() :]}"
    elif merges_first and (match := re.match(r"layers\.(\d)\.downsample\.", key)):
        key = f"stages.{int(match[1]) - 1}.downsample.{key[match.end() :]}"
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def _by_channel(values: Tensor) -> Tensor:
    """They stack 2 x 2 tokens as channel (2 dx + dy) C + c, and we as 4 c + 2 dy + dx. The shapes fit either way."""
    return values.unflatten(-1, (2, 2, -1)).transpose(-3, -1).flatten(-3)


def _resized_table(table: Tensor, window_size: int) -> Tensor:
    """`[offsets, heads]`, where the offsets are a square."""
    side = math.isqrt(len(table))
    wanted = 2 * window_size - 1
    if side == wanted:
        return table
    squares = table.T.unflatten(1, (side, side))[None].float()
    return functional.interpolate(squares, (wanted, wanted), mode="bicubic")[0].flatten(1).T
