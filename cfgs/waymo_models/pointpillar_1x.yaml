# PointPillars (Lang et al., 2019): SECOND's head on a pillar encoder, with no sparse convolution.
_BASE_CONFIG_: second.yaml

DATA_CONFIG:
  POINT_CLOUD_RANGE: [-74.88, -74.88, -2, 74.88, 74.88, 4]
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: shuffle_points, SHUFFLE_ENABLED: {train: true, test: true}}
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.32, 0.32, 6]
      MAX_POINTS_PER_VOXEL: 20
      MAX_NUMBER_OF_VOXELS: {train: 150000, test: 150000}

MODEL:
  NAME: PointPillar
  VFE: {NAME: PillarVFE, NUM_FILTERS: [64, 64]}
  BACKBONE_3D: null
  MAP_TO_BEV: {NAME: PointPillarScatter}
  BACKBONE_2D:
    NUM_FILTERS: [64, 128, 256]
    LAYER_NUMS: [3, 5, 5]
    LAYER_STRIDES: [1, 2, 2]
    NUM_UPSAMPLE_FILTERS: [128, 128, 128]
    UPSAMPLE_STRIDES: [1, 2, 4]

OPTIMIZATION: {BATCH_SIZE_PER_GPU: 2}
