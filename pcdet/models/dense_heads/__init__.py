"""Heads that predict boxes all over a bird's-eye map.

A head registers itself when its module is imported here. To add an output to the centre heads and TransFusion, derive
from `Branch` and use `register_branch`.
"""

from pcdet.models.dense_heads import (  # noqa: F401
    anchor_head,
    anchor_multi_head,
    center_head,
    iou_branch,
    sparse_center_head,
    transfusion_head,
    voting_head,
    voxelnext_head,
)
from pcdet.models.dense_heads.branch import Branch as Branch
from pcdet.models.dense_heads.branch import MatchedObjects as MatchedObjects
from pcdet.models.dense_heads.branch import register_branch as register_branch
from pcdet.models.slots import REGISTRIES

__all__ = REGISTRIES["DENSE_HEAD"].classes  # type: ignore[misc]  # a dict, as in OpenPCDet
