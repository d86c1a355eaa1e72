# CenterPoint (Yin, Zhou and Krähenbühl, 2021) on 10 cm voxels.
CLASS_NAMES: [Car, Bus, Truck, Pedestrian, Cyclist]

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/once_dataset.yaml

MODEL:
  NAME: CenterPoint
  VFE: {NAME: MeanVFE}
  BACKBONE_3D: {NAME: VoxelResBackBone8x}
  MAP_TO_BEV: {NAME: HeightCompression}
  BACKBONE_2D:
    NAME: BaseBEVBackbone
    NUM_FILTERS: [128, 256]
    LAYER_NUMS: [5, 5]
    LAYER_STRIDES: [1, 2]
    NUM_UPSAMPLE_FILTERS: [256, 256]
    UPSAMPLE_STRIDES: [1, 2]
  DENSE_HEAD:
    NAME: CenterHead
    USE_BIAS_BEFORE_NORM: true
    LOSS_CONFIG:
      LOSS_WEIGHTS: {loc_weight: 1}
    POST_PROCESSING:
      SCORE_THRESH: 0.1
      POST_CENTER_LIMIT_RANGE: [-75.2, -75.2, -5, 75.2, 75.2, 3]
      NMS_CONFIG: {NMS_THRESH: 0.01}

OPTIMIZATION:
  NUM_EPOCHS: 80
  BATCH_SIZE_PER_GPU: 4
  OPTIMIZER: adam_onecycle
  LR: 0.003
  WEIGHT_DECAY: 0.01
  GRAD_NORM_CLIP: 35
