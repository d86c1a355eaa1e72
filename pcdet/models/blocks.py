"""Convolution, BatchNorm and ReLU, as the backbones use them.

The ReLU is not in place: that would keep no less for backward, and torch refuses it after a backward hook.
"""

from typing import Any

from torch import nn

from pcdet import sparse

BACKBONE_NORM: dict[str, Any] = {"eps": 1e-3, "momentum": 0.01}


def sparse_block(conv: sparse.SparseConvolution) -> sparse.SparseSequential:
    return sparse.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels, **BACKBONE_NORM), nn.ReLU())


def dense_block(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    """A list, because checkpoints number the layers of several blocks in one sequence."""
    return [conv, nn.BatchNorm2d(conv.out_channels, **BACKBONE_NORM), nn.ReLU()]
