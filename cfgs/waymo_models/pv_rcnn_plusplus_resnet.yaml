# PV-RCNN++ on CenterPoint's residual backbone.
_BASE_CONFIG_: pv_rcnn_plusplus.yaml

MODEL:
  BACKBONE_3D: {NAME: VoxelResBackBone8x}
