# PointPillars (Lang et al., 2019): SECOND's head on a pillar encoder, with no sparse convolution.
_BASE_CONFIG_: second.yaml

DATA_CONFIG:
  POINT_CLOUD_RANGE: [0, -39.68, -3, 69.12, 39.68, 1]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - NAME: gt_sampling
        SAMPLE_GROUPS: {Car: 15, Pedestrian: 15, Cyclist: 15}  # on top of the scene's own objects
        USE_ROAD_PLANE: true
        PREPARE: {filter_by_min_points: {Car: 5, Pedestrian: 5, Cyclist: 5}, filter_by_difficulty: [-1]}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
      - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - NAME: shuffle_points
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.16, 0.16, 4]  # a pillar spans the whole height
      MAX_POINTS_PER_VOXEL: 32
      MAX_NUMBER_OF_VOXELS: {train: 16000, test: 40000}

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
    UPSAMPLE_STRIDES: [1, 2, 4]
