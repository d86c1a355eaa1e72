# MSMDFusion (Jiao et al., 2023): TransFusion-L, with a second sparse encoder for points lifted from 2D detections.
# Train transfusion_lidar.yaml first, and give its checkpoint as --pretrained_model: the LiDAR backbone is frozen.
_BASE_CONFIG_: transfusion_lidar.yaml

DATA_CONFIG:
  MAX_SWEEPS: 11
  EGO_RADIUS: 0
  CAMERA_CONFIG:
    IMAGE:  # 796 x 448, with ImageNet's mean colour on the right
      FINAL_DIM: [448, 800]
      RESIZE_LIM_TRAIN: [0.4978, 0.4978]
      RESIZE_LIM_TEST: [0.4978, 0.4978]
      FILTER: bilinear
      FILL: [124, 116, 104]
  VIRTUAL_POINTS: {DETECTIONS_2D: null}  # a 2D detector's COCO file; null takes the authors' point files
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:  # no gt_sampling: the images would not show its objects
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
      - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.9, 1.1]}
      - {NAME: random_world_translation, NOISE_TRANSLATE_STD: 0.5}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
      - {NAME: imgaug, RAND_FLIP: true}

MODEL:
  NAME: MSMDFusion
  BACKBONE_3D: {TAP_BEFORE_UNITS: true, FROZEN: true}
  IMAGE_BACKBONE:
    NAME: ResNet
    DEPTH: 50
    OUT_INDICES: [0, 1, 2, 3]
    FROZEN_STAGES: 4
    INIT_CFG: {checkpoint: timm/resnet50.a1_in1k}
  NECK: {NAME: FPN}  # it learns, since ImageNet's weights have none
  VTRANSFORM: {NAME: MultiDepthPainting, RELEASED_FORM: false}  # true for the authors' weights
  FUSER: {NAME: GatedVoxelFuser}
  DENSE_HEAD:
    TARGET_ASSIGNER_CONFIG:
      HUNGARIAN_ASSIGNER: {true_heights: true}

OPTIMIZATION:
  NUM_EPOCHS: 6
  BATCH_SIZE_PER_GPU: 2
  OPTIMIZER: adamw
  LR: 0.0001
  WEIGHT_DECAY: 0.05
  WARMUP_ITER: 1000
  DIV_FACTOR: 1000
  DECAY_STEP_LIST: [4, 5]
  GRAD_NORM_CLIP: 10

HOOK: {DisableAugmentationHook: null}
