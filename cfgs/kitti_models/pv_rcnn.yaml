# PV-RCNN (Shi et al., 2020): keypoints summarise the scene, and a second stage pools them.
_BASE_CONFIG_: second.yaml

DATA_CONFIG:
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - NAME: gt_sampling
        SAMPLE_GROUPS: {Car: 15, Pedestrian: 10, Cyclist: 10}
        USE_ROAD_PLANE: true
        PREPARE: {filter_by_min_points: 5, filter_by_difficulty: [-1]}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
      - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}

MODEL:
  NAME: PVRCNN
  PFE:
    NAME: VoxelSetAbstraction
    NUM_KEYPOINTS: 2048
    NUM_OUTPUT_FEATURES: 128
    FEATURES_SOURCE: [bev, raw_points, x_conv1, x_conv2, x_conv3, x_conv4]
    SA_LAYER:
      raw_points: {POOL_RADIUS: [0.4, 0.8], NSAMPLE: [16, 16], MLPS: [[16, 16], [16, 16]]}
      x_conv1: {POOL_RADIUS: [0.4, 0.8], NSAMPLE: [16, 16], MLPS: [[16, 16], [16, 16]]}
      x_conv2: {POOL_RADIUS: [0.8, 1.2], NSAMPLE: [16, 32], MLPS: [[32, 32], [32, 32]]}
      x_conv3: {POOL_RADIUS: [1.2, 2.4], NSAMPLE: [16, 32], MLPS: [[64, 64], [64, 64]]}
      x_conv4: {POOL_RADIUS: [2.4, 4.8], NSAMPLE: [16, 32], MLPS: [[64, 64], [64, 64]]}
  POINT_HEAD: {NAME: PointHeadSimple, USE_POINT_FEATURES_BEFORE_FUSION: true}
  ROI_HEAD:
    NAME: PVRCNNHead
    NMS_CONFIG:  # of the proposals
      TRAIN: {NMS_PRE_MAXSIZE: 9000, NMS_THRESH: 0.8, NMS_POST_MAXSIZE: 512}
      TEST: {NMS_PRE_MAXSIZE: 1024, NMS_THRESH: 0.7, NMS_POST_MAXSIZE: 100}
    ROI_GRID_POOL: {GRID_SIZE: 6, POOL_RADIUS: [0.8, 1.6], NSAMPLE: [16, 16], MLPS: [[64, 64], [64, 64]]}
  POST_PROCESSING:
    NMS_CONFIG: {NMS_THRESH: 0.1}

OPTIMIZATION: {BATCH_SIZE_PER_GPU: 2, LR: 0.01}
