"""DSVT's layers. Their names and their order are checkpoint keys."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcdet.models.layers.rows import RowNetwork
from pcdet.models.layers.window_sets import Sets
from pcdet.ops.neighbours import group_valid_rows

Reduction = Literal["attention", "maxpool", "linear"]
REDUCTION_HEADS = 8


class PositionEmbedding(nn.Module):
    """A small network from a voxel's place in its window, `[V, axes]`, to `[V, width]`."""

    def __init__(self, axes: int, width: int) -> None:
        super().__init__()
        layers = (nn.Linear(axes, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width))
        self.position_embedding_head = RowNetwork(*layers)

    def forward(self, positions: Tensor) -> Tensor:
        return self.position_embedding_head(positions)


class SetAttention(nn.Module):
    """A transformer's encoder layer, in which each voxel attends to those of its set.

    Args:
        width: The channels of the voxels.
        heads: The attention's heads.
        hidden: The channels within the feed-forward network.
        dropout: The dropout on the attention's weights.
        activation: The feed-forward network's.
    """

    def __init__(self, width: int, heads: int, hidden: int, dropout: float, activation: str) -> None:
        super().__init__()
        self.self_attn = nn.MultiheadAttention(width, heads, dropout)  # only its weights and options are used
        self.linear1 = nn.Linear(width, hidden)
        self.activation = nn.GELU() if activation == "gelu" else nn.ReLU()
        self.linear2 = nn.Linear(hidden, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)

    def forward(self, x: Tensor, embedding: Tensor, sets: Sets) -> Tensor:
        """`[V, width]` -> the same shape. The position's `embedding` joins the queries and the keys."""
        x = self.norm1(x + self._attend(x, embedding, sets))
        return self.norm2(x + self.linear2(self.activation(self.linear1(x))))

    def _attend(self, x: Tensor, embedding: Tensor, sets: Sets) -> Tensor:
        """The projections run once for each voxel, and not for each slot, of which there are about twice as many."""
        attention = self.self_attn
        placed = x + embedding
        in_sets = []
        for projected in _projections(attention, placed, placed, x):
            by_head = group_valid_rows(projected, sets.rows).unflatten(2, (attention.num_heads, -1))
            in_sets.append(by_head.transpose(1, 2))  # [S, heads, T, channels]
        queries, keys, values = in_sets
        mask = sets.is_key[:, None, None]
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask, attention.dropout * self.training)
        in_slots = mixed.transpose(1, 2).reshape(-1, attention.embed_dim)
        return attention.out_proj(in_slots.index_select(0, sets.first_slots))


class SetLayer(nn.Module):
    """`SetAttention`, with a further shortcut around it."""

    def __init__(self, attention: SetAttention) -> None:
        super().__init__()
        self.win_attn = attention
        self.norm = nn.LayerNorm(attention.self_attn.embed_dim)

    def forward(self, x: Tensor, embedding: Tensor, sets: Sets) -> Tensor:
        return self.norm(self.win_attn(x, embedding, sets) + x)


class SetBlock(nn.Module):
    """Two layers, whose sets cut a window along different axes. So features cross between the sets of a window."""

    is_stage = True  # the guard may recompute it

    def __init__(self, first: SetAttention, second: SetAttention) -> None:
        super().__init__()
        self.encoder_list = nn.ModuleList([SetLayer(first), SetLayer(second)])

    def forward(self, x: Tensor, embeddings: list[Tensor], sets: tuple[Sets, Sets]) -> Tensor:
        """`[V, width]` -> the same shape, with an embedding and sets for each layer."""
        for layer, embedding, layer_sets in zip(self.encoder_list, embeddings, sets, strict=True):
            x = layer(x, embedding, layer_sets)
        return x


class AttentionReduction(nn.Module):
    """Merges the slots of a coarser voxel: their maximum attends to all of them, the empty ones included."""

    def __init__(self, width: int, slots: int) -> None:
        super().__init__()
        self.pos_embedding = nn.Parameter(torch.zeros(slots, width))
        self.norm = nn.LayerNorm(width)
        self.self_attn = nn.MultiheadAttention(width, REDUCTION_HEADS)  # only its weights are used

    def forward(self, slots: Tensor) -> Tensor:
        """`[V, slots, width]` -> `[V, width]`.

        One query over a few keys is too small for a fused kernel, and V is beyond the batch size that those take.
        """
        maxima = slots.max(1, keepdim=True).values
        projections = _projections(self.self_attn, maxima, slots + self.pos_embedding, slots)
        query, keys, values = (projected.unflatten(2, (REDUCTION_HEADS, -1)) for projected in projections)
        weights = ((query * keys).sum(3, keepdim=True) / self.self_attn.head_dim**0.5).softmax(1)
        return self.norm(maxima[:, 0] + self.self_attn.out_proj((weights * values).sum(1).flatten(1)))


class MaxReduction(nn.Module):
    """Merges the slots of a coarser voxel by their maximum."""

    def forward(self, slots: Tensor) -> Tensor:
        """`[V, slots, width]` -> `[V, width]`."""
        return slots.max(1).values


class LinearReduction(nn.Module):
    """Merges the slots of a coarser voxel by a linear layer."""

    def __init__(self, width: int, slots: int, out_width: int) -> None:
        super().__init__()
        self.linear1 = nn.Linear(slots * width, out_width, bias=False)
        self.norm = nn.LayerNorm(out_width)

    def forward(self, slots: Tensor) -> Tensor:
        """`[V, slots, width]` -> `[V, out_width]`."""
        return self.norm(self.linear1(slots.flatten(1)))


def _projections(attention: nn.MultiheadAttention, *inputs: Tensor) -> list[Tensor]:
    """The queries, the keys and the values, from an input for each."""
    layers = zip(inputs, attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True)
    return [functional.linear(x, weight, bias) for x, weight, bias in layers]
