# A SECOND whose step takes milliseconds.
_BASE_CONFIG_: ../cfgs/simulated/second_small.yaml

DATA_CONFIG:
  POINT_CLOUD_RANGE: [0, -16, -3, 32, 16, 1]
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - NAME: shuffle_points
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.5, 0.5, 0.16]
      MAX_POINTS_PER_VOXEL: 3
      MAX_NUMBER_OF_VOXELS: {train: 4000, test: 4000}

MODEL:
  BACKBONE_3D: {NUM_FILTERS: [4, 8, 8, 8], OUT_CHANNELS: 8}
  BACKBONE_2D: {NUM_FILTERS: [8, 8], LAYER_NUMS: [0, 0], NUM_UPSAMPLE_FILTERS: [8, 8]}
  POST_PROCESSING:
    SCORE_THRESH: 0.0
    NMS_CONFIG: {NMS_POST_MAXSIZE: 10}

OPTIMIZATION:
  NUM_EPOCHS: 3
