# BEVFusion (Liu et al., 2023): TransFusion-L, with the images' features pooled into its bird's-eye map.
# Train transfusion_lidar.yaml first, and give its checkpoint as --pretrained_model.
_BASE_CONFIG_: transfusion_lidar.yaml

DATA_CONFIG:
  CAMERA_CONFIG:
    IMAGE: {FINAL_DIM: [256, 704], RESIZE_LIM_TRAIN: [0.38, 0.55], RESIZE_LIM_TEST: [0.48, 0.48]}
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:  # no gt_sampling: the images would not show its objects
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
      - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.9, 1.1]}
      - {NAME: random_world_translation, NOISE_TRANSLATE_STD: 0.5}
      - {NAME: imgaug, ROT_LIM: [-5.4, 5.4], RAND_FLIP: true}

MODEL:
  NAME: BevFusion
  IMAGE_BACKBONE:
    NAME: SwinTransformer
    DROP_PATH_RATE: 0.2
    # From ImageNet. The published result started from a Swin-T that was also trained on nuImages.
    INIT_CFG: {checkpoint: timm/swin_tiny_patch4_window7_224.ms_in1k}
  NECK: {NAME: GeneralizedLSSFPN}
  VTRANSFORM: {NAME: DepthLSSTransform}
  FUSER: {NAME: ConvFuser}

OPTIMIZATION:
  NUM_EPOCHS: 6
  BATCH_SIZE_PER_GPU: 3
  OPTIMIZER: adam_cosineanneal
  LR: 0.0001
  WARMUP_ITER: 500
  LOSS_SCALE_FP16: 32

HOOK: {DisableAugmentationHook: null}
