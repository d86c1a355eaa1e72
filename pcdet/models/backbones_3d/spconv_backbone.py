"""OpenPCDet's path to the blocks of a sparse 3D backbone."""

from pcdet.compat.blocks import SparseBasicBlock, post_act_block

__all__ = ["SparseBasicBlock", "post_act_block"]
