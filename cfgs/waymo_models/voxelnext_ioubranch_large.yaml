# VoxelNeXt (Chen et al., 2023) with twice the width, wider strided kernels, and a branch that predicts the IoU.
CLASS_NAMES: [Vehicle, Pedestrian, Cyclist]

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/waymo_dataset.yaml

MODEL:
  NAME: VoxelNeXt
  VFE: {NAME: MeanVFE}
  BACKBONE_3D:
    NAME: VoxelResBackBone8xVoxelNeXt
    CHANNELS: [32, 64, 128, 256, 256]
    SPCONV_KERNEL_SIZES: [5, 5, 3, 3]
    OUT_CHANNEL: 256
  DENSE_HEAD:
    NAME: VoxelNeXtHead
    USE_BIAS_BEFORE_NORM: true
    IOU_BRANCH: true
    SEPARATE_HEAD_CFG:
      HEAD_DICT:
        iou: {rectifier: [0.68, 0.71, 0.65]}
    POST_PROCESSING:
      POST_CENTER_LIMIT_RANGE: [-75.2, -75.2, -2, 75.2, 75.2, 4]
      NMS_CONFIG:
        NMS_THRESH: [0.8, 0.55, 0.55]
        NMS_PRE_MAXSIZE: [2048, 1024, 1024]
        NMS_POST_MAXSIZE: [200, 150, 150]

OPTIMIZATION:
  NUM_EPOCHS: 12
  BATCH_SIZE_PER_GPU: 4
  OPTIMIZER: adam_onecycle
  LR: 0.003
  WEIGHT_DECAY: 0.01
  GRAD_NORM_CLIP: 10
