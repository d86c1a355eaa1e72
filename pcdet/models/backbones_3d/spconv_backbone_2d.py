"""OpenPCDet's path to the blocks of a sparse 2D backbone."""

from functools import partial

from pcdet.compat import blocks

__all__ = ["SparseBasicBlock", "post_act_block"]

SparseBasicBlock = blocks.SparseBasicBlock2d
post_act_block = partial(blocks.post_act_block, axes=2)
