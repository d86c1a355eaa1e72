# PointRCNN (Shi, Wang and Li, 2019). It has no voxels: every point proposes a box.
CLASS_NAMES: [Car, Pedestrian, Cyclist]

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/kitti_dataset.yaml
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: sample_points, NUM_POINTS: {train: 16384, test: 16384}}

MODEL:
  NAME: PointRCNN
  BACKBONE_3D:
    NAME: PointNet2MSG
    SA_CONFIG:  # four levels, each with two radii
      NPOINTS: [4096, 1024, 256, 64]
      RADIUS: [[0.1, 0.5], [0.5, 1], [1, 2], [2, 4]]
      NSAMPLE: [[16, 32], [16, 32], [16, 32], [16, 32]]
      MLPS:
        - [[16, 16, 32], [32, 32, 64]]
        - [[64, 64, 128], [64, 96, 128]]
        - [[128, 196, 256], [128, 196, 256]]
        - [[256, 256, 512], [256, 384, 512]]
    FP_MLPS: [[128, 128], [256, 256], [512, 512], [512, 512]]
  POINT_HEAD:
    NAME: PointHeadBox
    TARGET_CONFIG:
      BOX_CODER_CONFIG:
        mean_size: [[3.9, 1.6, 1.56], [0.8, 0.6, 1.73], [1.76, 0.6, 1.73]]
  ROI_HEAD:
    NAME: PointRCNNHead
    DP_RATIO: 0
    SA_CONFIG:
      NPOINTS: [128, 32, -1]
      RADIUS: [0.2, 0.4, 100]
      NSAMPLE: [16, 16, 16]
      MLPS: [[128, 128, 128], [128, 128, 256], [256, 256, 512]]
    NMS_CONFIG:  # of the proposals
      TRAIN: {NMS_PRE_MAXSIZE: 9000, NMS_THRESH: 0.8, NMS_POST_MAXSIZE: 512}
      TEST: {NMS_PRE_MAXSIZE: 9000, NMS_THRESH: 0.85, NMS_POST_MAXSIZE: 100}
    TARGET_CONFIG: {CLS_SCORE_TYPE: cls, CLS_BG_THRESH: 0.45, CLS_FG_THRESH: 0.6}
  POST_PROCESSING:
    NMS_CONFIG: {NMS_THRESH: 0.1}

OPTIMIZATION:
  NUM_EPOCHS: 80
  BATCH_SIZE_PER_GPU: 2
  OPTIMIZER: adam_onecycle
  LR: 0.01
  WEIGHT_DECAY: 0.01
  GRAD_NORM_CLIP: 10
