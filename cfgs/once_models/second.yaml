# SECOND (Yan, Mao and Li, 2018).
CLASS_NAMES: [Car, Bus, Truck, Pedestrian, Cyclist]

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/once_dataset.yaml

MODEL:
  NAME: SECONDNet
  VFE: {NAME: MeanVFE}
  BACKBONE_3D: {NAME: VoxelBackBone8x}
  MAP_TO_BEV: {NAME: HeightCompression}
  BACKBONE_2D:
    NAME: BaseBEVBackbone
    NUM_FILTERS: [128, 256]
    LAYER_NUMS: [5, 5]
    LAYER_STRIDES: [1, 2]
    NUM_UPSAMPLE_FILTERS: [256, 256]
    UPSAMPLE_STRIDES: [1, 2]
  DENSE_HEAD:
    NAME: AnchorHeadSingle
    USE_DIRECTION_CLASSIFIER: true
    ANCHOR_GENERATOR_CONFIG:  # sizes are length, width, height; each comes at 0 and 90 degrees
      - class_name: Car
        anchor_sizes: [[4.38, 1.87, 1.59]]
        anchor_bottom_heights: [-1.71]
        matched_threshold: 0.6
        unmatched_threshold: 0.45
      - class_name: Bus
        anchor_sizes: [[11.11, 2.88, 3.41]]
        anchor_bottom_heights: [-1.74]
        matched_threshold: 0.55
        unmatched_threshold: 0.4
      - class_name: Truck
        anchor_sizes: [[7.52, 2.5, 2.62]]
        anchor_bottom_heights: [-1.55]
        matched_threshold: 0.55
        unmatched_threshold: 0.4
      - class_name: Pedestrian
        anchor_sizes: [[0.75, 0.76, 1.69]]
        anchor_bottom_heights: [-1.62]
        matched_threshold: 0.3
        unmatched_threshold: 0.15
      - class_name: Cyclist
        anchor_sizes: [[2.18, 0.79, 1.43]]
        anchor_bottom_heights: [-1.65]
        matched_threshold: 0.5
        unmatched_threshold: 0.35
    LOSS_CONFIG:
      LOSS_WEIGHTS: {cls_weight: 1.0, loc_weight: 2.0, dir_weight: 0.2}
  POST_PROCESSING:
    SCORE_THRESH: 0.1
    NMS_CONFIG: {NMS_THRESH: 0.01}

OPTIMIZATION:
  NUM_EPOCHS: 80
  BATCH_SIZE_PER_GPU: 4
  OPTIMIZER: adam_onecycle
  LR: 0.003
  WEIGHT_DECAY: 0.01
  GRAD_NORM_CLIP: 10
