# SECOND with a head for each group of similar classes (Zhu et al., 2019).
CLASS_NAMES: [car, truck, construction_vehicle, bus, trailer, barrier, motorcycle, bicycle, pedestrian, traffic_cone]

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/nuscenes_dataset.yaml

MODEL:
  NAME: SECONDNet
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
    NAME: AnchorHeadMulti
    SHARED_CONV_NUM_FILTER: 64
    RPN_HEAD_CFGS:
      - HEAD_CLS_NAME: [car]
      - HEAD_CLS_NAME: [truck, construction_vehicle]
      - HEAD_CLS_NAME: [bus, trailer]
      - HEAD_CLS_NAME: [barrier]
      - HEAD_CLS_NAME: [motorcycle, bicycle]
      - HEAD_CLS_NAME: [pedestrian, traffic_cone]
    SEPARATE_REG_CONFIG: {REG_LIST: ["reg:2", "height:1", "size:3", "angle:2", "velo:2"]}
    ANCHOR_GENERATOR_CONFIG:  # in the order of the heads
      - {class_name: car, anchor_sizes: [[4.63, 1.97, 1.74]], anchor_bottom_heights: [-0.95],
         matched_threshold: 0.6, unmatched_threshold: 0.45}
      - {class_name: truck, anchor_sizes: [[6.93, 2.51, 2.84]], anchor_bottom_heights: [-0.6],
         matched_threshold: 0.55, unmatched_threshold: 0.4}
      - {class_name: construction_vehicle, anchor_sizes: [[6.37, 2.85, 3.19]], anchor_bottom_heights: [-0.225],
         matched_threshold: 0.5, unmatched_threshold: 0.35}
      - {class_name: bus, anchor_sizes: [[10.5, 2.94, 3.47]], anchor_bottom_heights: [-0.085],
         matched_threshold: 0.55, unmatched_threshold: 0.4}
      - {class_name: trailer, anchor_sizes: [[12.29, 2.9, 3.87]], anchor_bottom_heights: [0.115],
         matched_threshold: 0.5, unmatched_threshold: 0.35}
      - {class_name: barrier, anchor_sizes: [[0.5, 2.53, 0.98]], anchor_bottom_heights: [-1.33],
         matched_threshold: 0.55, unmatched_threshold: 0.4}
      - {class_name: motorcycle, anchor_sizes: [[2.11, 0.77, 1.47]], anchor_bottom_heights: [-1.085],
         matched_threshold: 0.5, unmatched_threshold: 0.3}
      - {class_name: bicycle, anchor_sizes: [[1.7, 0.6, 1.28]], anchor_bottom_heights: [-1.18],
         matched_threshold: 0.5, unmatched_threshold: 0.35}
      - {class_name: pedestrian, anchor_sizes: [[0.73, 0.67, 1.77]], anchor_bottom_heights: [-0.935],
         matched_threshold: 0.6, unmatched_threshold: 0.4}
      - {class_name: traffic_cone, anchor_sizes: [[0.41, 0.41, 1.07]], anchor_bottom_heights: [-1.285],
         matched_threshold: 0.6, unmatched_threshold: 0.4}
    TARGET_ASSIGNER_CONFIG:
      BOX_CODER_CONFIG: {code_size: 9, encode_angle_by_sincos: true}
    LOSS_CONFIG:
      REG_LOSS_TYPE: WeightedL1Loss
      LOSS_WEIGHTS: {neg_cls_weight: 2.0, loc_weight: 0.25, code_weights: [1, 1, 1, 1, 1, 1, 1, 1, 0.2, 0.2]}
  POST_PROCESSING:
    SCORE_THRESH: 0.1
    NMS_CONFIG: {MULTI_CLASSES_NMS: true, NMS_THRESH: 0.2, NMS_PRE_MAXSIZE: 1000, NMS_POST_MAXSIZE: 83}

OPTIMIZATION:
  NUM_EPOCHS: 20
  BATCH_SIZE_PER_GPU: 4
  OPTIMIZER: adam_onecycle
  LR: 0.003
  WEIGHT_DECAY: 0.01
  GRAD_NORM_CLIP: 10
