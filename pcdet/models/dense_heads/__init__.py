"""Heads that predict boxes from the bird's-eye map."""

from pcdet.models.component import REGISTRIES
from pcdet.models.dense_heads import anchor_head, anchor_multi_head, center_head, transfusion_head, voxelnext_head  # noqa: F401

__all__ = REGISTRIES["DENSE_HEAD"].classes  # type: ignore[misc]  # a dict, as in OpenPCDet
