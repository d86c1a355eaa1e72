# Voxel R-CNN (Deng et al., 2021) for cars: a second stage refines each box from the backbone's voxels.
_BASE_CONFIG_: second.yaml
CLASS_NAMES: [Car]

DATA_CONFIG:
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - NAME: gt_sampling
        SAMPLE_GROUPS: {Car: 15}
        USE_ROAD_PLANE: true
        PREPARE: {filter_by_min_points: 5, filter_by_difficulty: [-1]}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
      - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}

MODEL:
  NAME: VoxelRCNN
  BACKBONE_2D: {NUM_FILTERS: [64, 128], NUM_UPSAMPLE_FILTERS: [128, 128]}
  DENSE_HEAD:
    ANCHOR_GENERATOR_CONFIG:
      - {class_name: Car, anchor_sizes: [[3.9, 1.6, 1.56]], anchor_bottom_heights: [-1.78],
         matched_threshold: 0.6, unmatched_threshold: 0.45}
  ROI_HEAD:
    NAME: VoxelRCNNHead
    NMS_CONFIG:  # of the proposals
      TRAIN: {NMS_PRE_MAXSIZE: 9000, NMS_THRESH: 0.8, NMS_POST_MAXSIZE: 512}
      TEST: {NMS_PRE_MAXSIZE: 2048, NMS_THRESH: 0.7, NMS_POST_MAXSIZE: 100}
    ROI_GRID_POOL:
      GRID_SIZE: 6
      POOL_LAYERS:
        x_conv2: {POOL_RADIUS: [0.4], QUERY_RANGES: [[4, 4, 4]], NSAMPLE: [16], MLPS: [[32, 32]]}
        x_conv3: {POOL_RADIUS: [0.8], QUERY_RANGES: [[4, 4, 4]], NSAMPLE: [16], MLPS: [[32, 32]]}
        x_conv4: {POOL_RADIUS: [1.6], QUERY_RANGES: [[4, 4, 4]], NSAMPLE: [16], MLPS: [[32, 32]]}
  POST_PROCESSING:
    SCORE_THRESH: 0.3
    NMS_CONFIG: {NMS_THRESH: 0.1}

OPTIMIZATION: {BATCH_SIZE_PER_GPU: 2, LR: 0.01}
