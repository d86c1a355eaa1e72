"""Heads that predict boxes from the bird's-eye map."""

from pcdet.models.dense_heads import anchor_head, center_head  # noqa: F401
