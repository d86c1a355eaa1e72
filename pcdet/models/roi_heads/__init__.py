"""The ROI_HEAD slot: second stages. They share proposals, sampling, targets and losses, and differ in how they pool."""

from pcdet.models.roi_heads import (  # noqa: F401
    part_a2_head,
    point_rcnn_head,
    pv_rcnn_head,
    second_head,
    virconv_head,
    voxel_rcnn_head,
)
from pcdet.models.slots import REGISTRIES

__all__ = REGISTRIES["ROI_HEAD"].classes  # type: ignore[misc]  # a dict, as in OpenPCDet
