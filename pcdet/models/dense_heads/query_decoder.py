"""One post-norm transformer decoder layer, between queries and the cells of a map."""

from collections import OrderedDict

from torch import Tensor, nn


class QueryDecoder(nn.Module):
    """Lets each query look at the other queries, and then at the whole map.

    Looking at each other is how two queries on one object learn to leave it to one of them, which replaces NMS.

    Args:
        width: The channels of the queries and of the map.
        heads: The attention heads.
        feed_forward: The hidden channels of the feed-forward network.
        dropout: The probability of every dropout in the layer.
        activation: That of the feed-forward network.
    """

    def __init__(self, width: int, heads: int, feed_forward: int, dropout: float, activation: nn.Module) -> None:
        super().__init__()
        self.self_attn = nn.MultiheadAttention(width, heads, dropout, batch_first=True)
        self.multihead_attn = nn.MultiheadAttention(width, heads, dropout, batch_first=True)
        self.linear1 = nn.Linear(width, feed_forward)
        self.linear2 = nn.Linear(feed_forward, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.norm3 = nn.LayerNorm(width)
        self.self_posembed = _position_embedding(width)
        self.cross_posembed = _position_embedding(width)
        self.dropout = nn.Dropout(dropout)
        self.activation = activation
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)

    def forward(self, queries: Tensor, cells: Tensor, query_xy: Tensor, cell_xy: Tensor) -> Tensor:
        """Update the queries. Positions are added to the attention's values too, but not to the residual.

        Args:
            queries: `[B, C, Q]`.
            cells: `[B, C, N]`: the map's features.
            query_xy: `[B, 2, Q]`, in cells.
            cell_xy: `[B, 2, N]`, in cells.

        Returns:
            The queries' new features, `[B, C, Q]`.
        """
        x = queries.mT
        query_positions = self.self_posembed(query_xy).mT
        placed_cells = (cells + self.cross_posembed(cell_xy)).mT

        placed_queries = x + query_positions
        from_queries, _ = self.self_attn(placed_queries, placed_queries, placed_queries, need_weights=False)
        x = self.norm1(x + self.dropout(from_queries))

        from_map, _ = self.multihead_attn(x + query_positions, placed_cells, placed_cells, need_weights=False)
        x = self.norm2(x + self.dropout(from_map))

        hidden = self.dropout(self.activation(self.linear1(x)))
        x = self.norm3(x + self.dropout(self.linear2(hidden)))
        return x.mT


def _position_embedding(width: int) -> nn.Module:
    """A small network from `[B, 2, N]` positions to `[B, width, N]`, nested as the checkpoints' keys are."""
    layers = nn.Sequential(nn.Conv1d(2, width, 1), nn.BatchNorm1d(width), nn.ReLU(), nn.Conv1d(width, width, 1))
    return nn.Sequential(OrderedDict(position_embedding_head=layers))
