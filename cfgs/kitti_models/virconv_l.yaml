# VirConv-L (Wu et al., 2023) for cars, on a scan with virtual points. docs/virconv.md lists where it differs.
_BASE_CONFIG_: voxel_rcnn_car.yaml

DATA_CONFIG:
  VIRTUAL_POINTS: {DEPTH_MAPS: null}  # null takes training/velodyne_depth/, or else completes the scan itself
  TRAIN_RENAME: {Van: Car}
  POINT_FEATURE_ENCODING:
    src_feature_list: [x, y, z, intensity, red, green, blue, tag]
    used_feature_list: [x, y, z, intensity, red, green, blue, tag]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - NAME: gt_sampling
        SAMPLE_GROUPS: {Car: 10}
        USE_ROAD_PLANE: true
        PREPARE: {filter_by_min_points: 5, filter_by_difficulty: [-1]}
      - NAME: gt_sampling  # and some that look distant and partly hidden
        SAMPLE_GROUPS: {Car: 10}
        THIN_TO: [0.006, 0.003]
        MOST_HIDDEN_SHARE: 0.5
        USE_ROAD_PLANE: true
        PREPARE: {filter_by_min_points: 5, filter_by_difficulty: [-1]}
      - {NAME: random_local_translation, LOCAL_TRANSLATION_RANGE: [-0.25, 0.25], ALONG_AXIS_LIST: [x, y]}
      - {NAME: random_local_rotation, LOCAL_ROT_ANGLE: 0.157}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
      - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}
      - {NAME: random_local_pyramid_aug, DROP_PROB: 0.25, SPARSIFY_PROB: 0.05, SPARSIFY_MAX_NUM: 50,
         SWAP_PROB: 0.1, SWAP_MAX_NUM: 50}
  DATA_PROCESSOR:
    - {NAME: discard_virtual_points, KEPT_SHARE: 0.2, BINS: {train: 2, test: 10}}
    - NAME: mask_points_and_boxes_outside_range
    - NAME: shuffle_points
    - NAME: real_points_first
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.05, 0.05, 0.05]
      MAX_POINTS_PER_VOXEL: 5
      MAX_NUMBER_OF_VOXELS: {train: 40000, test: 40000}

MODEL:
  NAME: VirConv-L
  VFE: {MAX_OF_LAST: true}
  BACKBONE_3D: {NAME: VirConvL8x}
  BACKBONE_2D: {LAYER_NUMS: [4, 4]}
  ROI_HEAD:
    NAME: TEDMHead
    DP_RATIO: 0.01
    NMS_CONFIG:
      TRAIN: {NMS_PRE_MAXSIZE: 4000}
      TEST: {NMS_PRE_MAXSIZE: 2000, NMS_THRESH: 0.75, NMS_POST_MAXSIZE: 50}
    COARSE_GRID_SIZE: 4
    ROI_GRID_POOL:
      FEATURES_SOURCE: [x_conv3, x_conv4]
      POOL_LAYERS:
        x_conv3: {POOL_RADIUS: [0.4, 0.8], QUERY_RANGES: [[2, 2, 2], [4, 4, 4]], NSAMPLE: [16, 16], MLPS: [[32, 32], [32, 32]]}
        x_conv4: {POOL_RADIUS: [0.8, 1.6], QUERY_RANGES: [[2, 2, 2], [4, 4, 4]], NSAMPLE: [16, 16], MLPS: [[32, 32], [32, 32]]}
    TARGET_CONFIG: {ROI_PER_IMAGE: 160}
    LOSS_CONFIG:
      LOSS_WEIGHTS: {rcnn_overlap_weight: 1.5}
  POST_PROCESSING:
    SCORE_THRESH: 0.5
    BOX_FUSION: {JOIN_IOU: 0.85, DROP_IOU: 0.03}

OPTIMIZATION: {NUM_EPOCHS: 50}
