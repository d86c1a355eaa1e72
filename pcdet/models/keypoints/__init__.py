"""The PFE and POINT_HEAD slots: features at PV-RCNN's keypoints, and a head that tells which lie on objects."""

from pcdet.models.keypoints import point_head, set_abstraction  # noqa: F401
