"""The components that join cameras and LiDAR: the slots VTRANSFORM and FUSER.

BEVFusion is `lift_splat` and `conv_fuser`. MSMDFusion is `point_painting` and `gated_fuser`.
"""

from pcdet.models.fusion import conv_fuser, gated_fuser, lift_splat, point_painting  # noqa: F401  (they register)
