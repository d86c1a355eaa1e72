"""One post-norm transformer decoder layer, between queries and the cells of a map."""

from collections import OrderedDict

from torch import Tensor, nn


class QueryDecoder(nn.Module):
    def __init__(self, width: int, heads: int, feed_forward: int, dropout: float, activation: nn.Module) -> None:
        super().__init__()
        self.self_attn = nn.MultiheadAttention(width, heads, dropout, batch_first=True)
        self.multihead_attn = nn.MultiheadAttention(width, heads, dropout, batch_first=True)
        self.linear1, self.linear2 = nn.Linear(width, feed_forward), nn.Linear(feed_forward, width)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.self_posembed, self.cross_posembed = _position_embedding(width), _position_embedding(width)
        self.dropout, self.activation = nn.Dropout(dropout), activation
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)

    def forward(self, queries: Tensor, cells: Tensor, query_xy: Tensor, cell_xy: Tensor) -> Tensor:
        """Features `[B, C, N]` at positions `[B, 2, N]`. Returns the queries' new features.

        Positions are added to the values too, but not to the residual.
        """
        x, where = queries.mT, self.self_posembed(query_xy).mT
        scene, placed = (cells + self.cross_posembed(cell_xy)).mT, x + where
        x = self.norm1(x + self.dropout(self.self_attn(placed, placed, placed, need_weights=False)[0]))
        x = self.norm2(x + self.dropout(self.multihead_attn(x + where, scene, scene, need_weights=False)[0]))
        return self.norm3(x + self.dropout(self.linear2(self.dropout(self.activation(self.linear1(x)))))).mT


def _position_embedding(width: int) -> nn.Module:
    layers = nn.Sequential(nn.Conv1d(2, width, 1), nn.BatchNorm1d(width), nn.ReLU(), nn.Conv1d(width, width, 1))
    return nn.Sequential(OrderedDict(position_embedding_head=layers))
