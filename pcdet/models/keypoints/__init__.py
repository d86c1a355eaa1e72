"""The PFE and POINT_HEAD slots: features at PV-RCNN's keypoints, and heads that predict for each point."""

from pcdet.models.keypoints import point_head, set_abstraction  # noqa: F401
