# The demo: a SECOND that trains on a CPU in minutes, on the scenes that `pcdet simulate data/simulated` writes.
_BASE_CONFIG_: ../kitti_models/second.yaml
CLASS_NAMES: [Car]

DATA_CONFIG:
  DATA_PATH: data/simulated
  POINT_CLOUD_RANGE: [0, -20, -3, 36, 20, 1]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - {NAME: gt_sampling, SAMPLE_GROUPS: {Car: 20}, USE_ROAD_PLANE: true}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.2}
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - NAME: shuffle_points
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.125, 0.125, 0.16]
      MAX_POINTS_PER_VOXEL: 5
      MAX_NUMBER_OF_VOXELS: {train: 16000, test: 40000}

MODEL:
  BACKBONE_3D: {NUM_FILTERS: [16, 32, 32, 48], OUT_CHANNELS: 64}
  BACKBONE_2D:
    NUM_FILTERS: [64, 96]
    LAYER_NUMS: [2, 1]
    NUM_UPSAMPLE_FILTERS: [48, 48]
    UPSAMPLE_STRIDES: [2, 4]
  DENSE_HEAD:
    ANCHOR_GENERATOR_CONFIG:
      - class_name: Car
        anchor_sizes: [[4.0, 1.7, 1.5]]
        anchor_bottom_heights: [-1.73]
        align_center: true
        matched_threshold: 0.55
        unmatched_threshold: 0.4
    LOSS_CONFIG:
      LOSS_WEIGHTS: {code_weights: [1, 1, 3, 1, 1, 1, 1]}  # or so short a run would not learn the height

OPTIMIZATION:
  NUM_EPOCHS: 6
  BATCH_SIZE_PER_GPU: 2
  LR: 0.003
