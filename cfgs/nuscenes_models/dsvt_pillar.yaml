# DSVT (Wang et al., 2023) under TransFusion's head, with a branch for the IoU.
# Its authors also give the boxes an IoU loss and an NMS, which that head does not have here.
_BASE_CONFIG_: transfusion_lidar.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.3, 0.3, 8]}

MODEL:
  VFE: {NAME: DynamicVoxelVFE, NUM_FILTERS: [128, 128]}
  BACKBONE_3D:
    NAME: DSVT
    USE_BIAS: null
    INPUT_LAYER:
      window_shape: [[30, 30, 1]]
      hybrid_factor: [1, 1, 1]
      shifts_list: [[[0, 0, 0], [15, 15, 0]]]
    set_info: [[90, 4]]  # the pillars in a set, and the blocks
    d_model: [128]
    nhead: [8]
    dim_feedforward: [256]
  MAP_TO_BEV: {NAME: PointPillarScatter3d}
  BACKBONE_2D:
    NAME: BaseBEVResBackbone
    NUM_FILTERS: [128, 128, 256]
    LAYER_NUMS: [1, 2, 2]
    LAYER_STRIDES: [1, 2, 2]
    NUM_UPSAMPLE_FILTERS: [128, 128, 128]
    UPSAMPLE_STRIDES: [0.5, 1, 2]
    USE_CONV_FOR_NO_STRIDE: false
  DENSE_HEAD:
    SEPARATE_HEAD_CFG:
      HEAD_DICT:
        iou: {rectify: true, rectifier: 0.5}

OPTIMIZATION:
  BATCH_SIZE_PER_GPU: 2
  LR: 0.003
  WEIGHT_DECAY: 0.05
  BETAS: [0.9, 0.99]
  MOMS: [0.95, 0.85]
  LOSS_SCALE_FP16: 4

HOOK:
  DisableAugmentationHook: {NUM_LAST_EPOCHS: 4}
