# CenterPoint (Yin, Zhou and Krähenbühl, 2021) on 10 cm voxels.
CLASS_NAMES: [car, truck, construction_vehicle, bus, trailer, barrier, motorcycle, bicycle, pedestrian, traffic_cone]

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/nuscenes_dataset.yaml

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
    CLASS_NAMES_EACH_HEAD:
      [[car], [truck, construction_vehicle], [bus, trailer], [barrier], [motorcycle, bicycle], [pedestrian, traffic_cone]]
    USE_BIAS_BEFORE_NORM: true
    SEPARATE_HEAD_CFG: {HEAD_ORDER: [center, center_z, dim, rot, vel]}
    LOSS_CONFIG:  # as in OpenPCDet, the two small weights fall on the heading, not the velocity
      LOSS_WEIGHTS: {loc_weight: 0.25, code_weights: [1, 1, 1, 1, 1, 1, 0.2, 0.2, 1, 1]}
    POST_PROCESSING:
      SCORE_THRESH: 0.1
      POST_CENTER_LIMIT_RANGE: [-61.2, -61.2, -10, 61.2, 61.2, 10]
      NMS_CONFIG: {NMS_THRESH: 0.2, NMS_PRE_MAXSIZE: 1000, NMS_POST_MAXSIZE: 83}

OPTIMIZATION:
  NUM_EPOCHS: 30
  BATCH_SIZE_PER_GPU: 4
  OPTIMIZER: adam_onecycle
  LR: 0.003
  WEIGHT_DECAY: 0.01
  GRAD_NORM_CLIP: 10
