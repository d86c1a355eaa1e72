"""OpenPCDet's path to the dense residual block."""

from pcdet.compat.blocks import BasicBlock

__all__ = ["BasicBlock"]
