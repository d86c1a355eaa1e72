# PointPillars with a head for each group of similar classes.
_BASE_CONFIG_: cbgs_second_multihead.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: shuffle_points, SHUFFLE_ENABLED: {train: true, test: true}}
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.2, 0.2, 8]
      MAX_POINTS_PER_VOXEL: 20
      MAX_NUMBER_OF_VOXELS: {train: 30000, test: 30000}

MODEL:
  NAME: PointPillar
  VFE: {NAME: PillarVFE, NUM_FILTERS: [64]}
  BACKBONE_3D: null
  MAP_TO_BEV: {NAME: PointPillarScatter}
  BACKBONE_2D:
    NUM_FILTERS: [64, 128, 256]
    LAYER_NUMS: [3, 5, 5]
    LAYER_STRIDES: [2, 2, 2]
    NUM_UPSAMPLE_FILTERS: [128, 128, 128]
    UPSAMPLE_STRIDES: [0.5, 1, 2]

OPTIMIZATION: {LR: 0.001}
