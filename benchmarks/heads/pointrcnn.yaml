_BASE_CONFIG_: ../../cfgs/kitti_models/pointrcnn.yaml
CLASS_NAMES: [Car]

DATA_CONFIG:
  POINT_CLOUD_RANGE: [0, -20, -3, 36, 20, 1]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - {NAME: gt_sampling, SAMPLE_GROUPS: {Car: 20}, USE_ROAD_PLANE: true}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: sample_points, NUM_POINTS: {train: 8192, test: 8192}}

MODEL:
  BACKBONE_3D:
    SA_CONFIG:
      NPOINTS: [1024, 256, 64]
      RADIUS: [[0.8], [2], [4]]
      NSAMPLE: [[16], [16], [16]]
      MLPS: [[[16, 32]], [[48, 64]], [[96, 128]]]
    FP_MLPS: [[48], [96], [128]]
  POINT_HEAD:
    CLS_FC: [32]
    REG_FC: [64]
    TARGET_CONFIG:
      BOX_CODER_CONFIG: {mean_size: [[4.0, 1.7, 1.5]]}
  ROI_HEAD:
    ROI_POINT_POOL: {NUM_SAMPLED_POINTS: 96, POOL_EXTRA_WIDTH: [1, 1, 0.4]}
    XYZ_UP_LAYER: [48]
    SA_CONFIG: {NPOINTS: [-1], RADIUS: [100], NSAMPLE: [96], MLPS: [[64, 128]]}
    CLS_FC: [64]
    REG_FC: [128]
    NMS_CONFIG:
      TRAIN: {NMS_PRE_MAXSIZE: 2000, NMS_POST_MAXSIZE: 256}
      TEST: {NMS_PRE_MAXSIZE: 4000, NMS_THRESH: 0.7}
    TARGET_CONFIG: {ROI_PER_IMAGE: 48, CLS_SCORE_TYPE: roi_iou, CLS_BG_THRESH: 0.25, CLS_FG_THRESH: 0.7}
  POST_PROCESSING: {EVAL_METRIC: lidar}

OPTIMIZATION: {NUM_EPOCHS: 8}
