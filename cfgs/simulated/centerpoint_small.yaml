# A CenterPoint on dynamic pillars that trains on a CPU in minutes, on the demo's scenes.
_BASE_CONFIG_: ../kitti_models/centerpoint_dyn_pillar.yaml
CLASS_NAMES: [Car]

DATA_CONFIG:
  DATA_PATH: data/simulated
  POINT_CLOUD_RANGE: [0, -20, -3, 36, 20, 1]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - {NAME: gt_sampling, SAMPLE_GROUPS: {Car: 20}, USE_ROAD_PLANE: true}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.25, 0.25, 4]}

MODEL:
  VFE: {NUM_FILTERS: [24]}
  BACKBONE_2D:
    NUM_FILTERS: [32, 64]
    LAYER_NUMS: [1, 3]
    LAYER_STRIDES: [2, 2]
    NUM_UPSAMPLE_FILTERS: [32, 32]
    UPSAMPLE_STRIDES: [1, 2]
  DENSE_HEAD: {SHARED_CONV_CHANNEL: 24}

OPTIMIZATION:
  NUM_EPOCHS: 6
  BATCH_SIZE_PER_GPU: 2
