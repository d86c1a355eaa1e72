# CenterPoint on dynamic pillars, which keep every point.
_BASE_CONFIG_: centerpoint.yaml

DATA_CONFIG:
  POINT_CLOUD_RANGE: [0, -39.68, -3, 69.12, 39.68, 1]
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.16, 0.16, 4]}

MODEL:
  VFE: {NAME: DynPillarVFE, NUM_FILTERS: [64, 64]}
  BACKBONE_3D: null
  MAP_TO_BEV: {NAME: PointPillarScatter}
  BACKBONE_2D:
    NUM_FILTERS: [64, 128, 256]
    LAYER_NUMS: [3, 5, 5]
    LAYER_STRIDES: [2, 2, 2]
    NUM_UPSAMPLE_FILTERS: [128, 128, 128]
    UPSAMPLE_STRIDES: [1, 2, 4]
