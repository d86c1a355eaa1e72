# CenterPoint on dynamic pillars, which keep every point.
_BASE_CONFIG_: cbgs_voxel01_res3d_centerpoint.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.2, 0.2, 8]}

MODEL:
  VFE: {NAME: DynPillarVFE, NUM_FILTERS: [64, 64]}
  BACKBONE_3D: null
  MAP_TO_BEV: {NAME: PointPillarScatter}
  BACKBONE_2D:
    NUM_FILTERS: [64, 128, 256]
    LAYER_NUMS: [3, 5, 5]
    LAYER_STRIDES: [2, 2, 2]
    NUM_UPSAMPLE_FILTERS: [128, 128, 128]
    UPSAMPLE_STRIDES: [0.5, 1, 2]

OPTIMIZATION: {NUM_EPOCHS: 20, LR: 0.001}
