"""What tells a sparse layer from an ordinary one."""

import enum

from torch import nn


class SparseModule(nn.Module):
    """The base of modules that take a whole `SparseConvTensor`.

    Derive your own sparse blocks from it: `SparseSequential` gives any other module only the features.

    Args:
        name: A label of your choice.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class ConvAlgo(enum.Enum):
    """spconv's choice of kernels. Layers take it as `algo`, where it has no effect."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
