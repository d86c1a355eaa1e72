"""Swin's attention: among the tokens of each square window of a dense map."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcdet.ops.neighbours import group_valid_rows

_APART = -100.0  # added to the logit of two tokens that only the roll has brought together


def padded_to_multiple(x: Tensor, size: int) -> Tensor:
    """Pad `[N, h, w, C]` with zeros, at the right and at the bottom."""
    height, width = x.shape[1:3]
    return functional.pad(x, (0, 0, 0, -width % size, 0, -height % size))


class WindowAttention(nn.Module):
    """Self-attention within windows of `size` x `size` tokens, with a learned bias for each offset between two."""

    relative_position_index: Tensor

    def __init__(self, channels: int, heads: int, size: int, attention_dropout: float, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.size = size
        self.attention_dropout = attention_dropout
        self.relative_position_bias_table = nn.Parameter(torch.zeros((2 * size - 1) ** 2, heads))
        positions = torch.cartesian_prod(torch.arange(size), torch.arange(size))
        dy, dx = (positions[:, None] - positions + size - 1).unbind(2)
        self.register_buffer("relative_position_index", dy * (2 * size - 1) + dx)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)
        self.dropout = nn.Dropout(dropout)

    def forward(self, windows: Tensor, mask: Tensor) -> Tensor:
        """`[N, windows, tokens, C]` -> the same shape. `mask: [windows, tokens, tokens]` is added to the logits."""
        qkv = self.qkv(windows).unflatten(3, (3, self.heads, -1))
        # Windows and heads share one axis, since the fused kernels take four, and a bias that all images have alike.
        query, key, value = qkv.permute(3, 0, 1, 4, 2, 5).flatten(2, 3)
        bias = group_valid_rows(self.relative_position_bias_table, self.relative_position_index).permute(2, 0, 1)
        bias = (mask[:, None] + bias).flatten(0, 1).to(query.dtype).contiguous()
        dropout = self.attention_dropout * self.training
        attended = functional.scaled_dot_product_attention(query, key, value, bias[None], dropout)
        attended = attended.unflatten(1, (-1, self.heads)).transpose(2, 3).flatten(3)
        return self.dropout(self.proj(attended))


class ShiftedWindows(nn.Module):
    """Cuts a map `[N, h, w, C]` into windows, attends within each, and puts them together again.

    As in the detectors' Swin, the padding comes before the shift and is not masked, and even a map of one window is
    shifted. Pretrained detectors depend on that.
    """

    def __init__(self, attention: WindowAttention, shifted: bool) -> None:
        super().__init__()
        self.w_msa = attention
        self.size = attention.size
        self.shift = shifted * (attention.size // 2)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[1:3]
        x = padded_to_multiple(x, self.size).roll((-self.shift, -self.shift), dims=(1, 2))
        windows = self.w_msa(self._cut(x), self._mask(x))

        windows = windows.unflatten(2, (self.size, self.size)).unflatten(1, (x.shape[1] // self.size, -1))
        x = windows.transpose(2, 3).reshape(x.shape)
        return x.roll((self.shift, self.shift), dims=(1, 2))[:, :height, :width]

    def _cut(self, x: Tensor) -> Tensor:
        """`[N, h, w, C]` -> `[N, windows, tokens, C]`, both in row order."""
        x = x.unflatten(2, (-1, self.size)).unflatten(1, (-1, self.size))
        return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)

    def _mask(self, x: Tensor) -> Tensor:
        """The roll has put the first rows and columns behind the last ones."""
        height, width = x.shape[1:3]
        is_rolled_row = torch.arange(height, device=x.device) >= height - self.shift
        is_rolled_column = torch.arange(width, device=x.device) >= width - self.shift
        regions = self._cut((2 * is_rolled_row[:, None] + is_rolled_column)[None, :, :, None])[0]
        return (regions != regions.mT) * _APART
