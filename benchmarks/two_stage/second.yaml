# A small SECOND for cars within 51 m. The other two add a second stage to it.
_BASE_CONFIG_: ../../cfgs/kitti_models/voxel_rcnn_car.yaml

DATA_CONFIG:
  POINT_CLOUD_RANGE: [0, -25.6, -3, 51.2, 25.6, 1]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - {NAME: gt_sampling, SAMPLE_GROUPS: 12, PREPARE: {filter_by_min_points: 5, filter_by_difficulty: [-1]}}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.4}
      - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - NAME: shuffle_points
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.1, 0.1, 0.16]
      MAX_POINTS_PER_VOXEL: 5
      MAX_NUMBER_OF_VOXELS: {train: 16000, test: 40000}

MODEL:
  NAME: SECONDNet
  BACKBONE_3D: {NUM_FILTERS: [16, 32, 32, 48], OUT_CHANNELS: 64}
  BACKBONE_2D: {NUM_FILTERS: [64, 96], LAYER_NUMS: [2, 1], NUM_UPSAMPLE_FILTERS: [48, 48], UPSAMPLE_STRIDES: [2, 4]}
  ROI_HEAD: null
  POST_PROCESSING: {SCORE_THRESH: 0.1}

OPTIMIZATION: {NUM_EPOCHS: 20, LR: 0.003}
