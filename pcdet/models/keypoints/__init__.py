"""PV-RCNN's keypoints: their features, and a head that tells which lie on objects."""

from pcdet.models.keypoints import point_head, set_abstraction  # noqa: F401
