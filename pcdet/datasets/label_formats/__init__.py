"""The label formats of a user's folder. Each module here registers those of one tool."""

from pcdet.datasets.label_formats import (  # noqa: F401  (they register)
    kitti,
    label_cloud,
    mmdet3d,
    openlabel,
    supervisely,
    sustech,
    text,
    tracklets,
    xtreme1,
)
