"""Networks over rows of features, `[N, C]`, where N depends on the data and may be 0 or 1."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from pcdet.sparse.single_row import safe_for_batch_norm


class RowNetwork(nn.Sequential):
    """Layers in a row, whose BatchNorms use their running statistics if there is only one row."""

    def forward(self, input: Tensor) -> Tensor:
        x = input
        for layer in self:
            x = layer(safe_for_batch_norm(x))
        return x


class RowConv(nn.Conv2d):
    """A linear layer whose weight is stored as that of a 1 x 1 convolution, as checkpoints have it."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool) -> None:
        super().__init__(in_channels, out_channels, 1, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight.flatten(1), self.bias)


def shared_mlp(widths: Sequence[int], use_norm: bool = True) -> RowNetwork:
    """Blocks of a `RowConv`, a BatchNorm or else a bias, and a ReLU, from the first of these widths to the last."""
    network = RowNetwork()
    for in_channels, out_channels in itertools.pairwise(widths):
        network.append(RowConv(in_channels, out_channels, bias=not use_norm))
        if use_norm:
            network.append(nn.BatchNorm1d(out_channels))
        network.append(nn.ReLU())
    return network
