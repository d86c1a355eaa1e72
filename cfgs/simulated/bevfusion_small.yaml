# A BEVFusion that trains on a CPU in minutes. Only colour tells its two classes apart. Its scenes are those of
# `pcdet simulate data/simulated_cameras --layout cameras`.
CLASS_NAMES: [red_car, blue_car]

DATA_CONFIG:
  DATASET: CustomDataset
  DATA_PATH: data/simulated_cameras
  POINT_CLOUD_RANGE: [0, -20, -3, 36, 20, 1]
  CAMERA_CONFIG:
    IMAGE: {FINAL_DIM: [64, 160]}
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.2}
      - {NAME: imgaug, RAND_FLIP: true}
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.5, 0.5, 4]}

MODEL:
  NAME: BevFusion
  VFE: {NAME: DynPillarVFE, NUM_FILTERS: [24]}
  MAP_TO_BEV: {NAME: PointPillarScatter}
  IMAGE_BACKBONE: {NAME: SwinTransformer, EMBED_DIMS: 16, DEPTHS: [2, 2, 2], NUM_HEADS: [1, 2, 4], OUT_INDICES: [1, 2]}
  NECK: {NAME: GeneralizedLSSFPN, OUT_CHANNELS: 32}
  VTRANSFORM:
    NAME: DepthLSSTransform
    OUT_CHANNEL: 16
    DBOUND: [4, 36, 1]
    ZBOUND: [-0.5, 0.5, 1]  # the first cell reaches a step further down, so this keeps a car's heights and no road
    DOWNSAMPLE: 1
  FUSER: {NAME: ConvFuser, OUT_CHANNEL: 32}
  BACKBONE_2D:
    NAME: BaseBEVBackbone
    NUM_FILTERS: [32, 48]
    LAYER_NUMS: [1, 2]
    LAYER_STRIDES: [1, 2]
    NUM_UPSAMPLE_FILTERS: [24, 24]
    UPSAMPLE_STRIDES: [1, 2]
  DENSE_HEAD:
    NAME: AnchorHeadSingle
    USE_DIRECTION_CLASSIFIER: true
    ANCHOR_GENERATOR_CONFIG:
      - &car
        class_name: red_car
        anchor_sizes: [[4.0, 1.7, 1.5]]
        anchor_bottom_heights: [-1.73]
        align_center: true
        matched_threshold: 0.55
        unmatched_threshold: 0.4
      - {<<: *car, class_name: blue_car}
    LOSS_CONFIG:
      LOSS_WEIGHTS: {cls_weight: 8}  # with 1, so short a run learns the boxes and never looks at the colours
  POST_PROCESSING:
    SCORE_THRESH: 0.1
    NMS_CONFIG: {NMS_THRESH: 0.01}

OPTIMIZATION:
  NUM_EPOCHS: 10
  BATCH_SIZE_PER_GPU: 2
  OPTIMIZER: adam_onecycle
  LR: 0.003
  WEIGHT_DECAY: 0.01
  GRAD_NORM_CLIP: 10
