# DSVT (Wang et al., 2023) on pillars: attention within windows, and no sparse convolution.
# The head and the schedule are those that HEDNet took over from it.
_BASE_CONFIG_: hednet.yaml

DATA_CONFIG:
  POINT_CLOUD_RANGE: [-74.88, -74.88, -2, 74.88, 74.88, 4]
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.32, 0.32, 6]}

MODEL:
  VFE: {NUM_FILTERS: [192, 192]}
  BACKBONE_3D:
    NAME: DSVT
    INPUT_LAYER:
      window_shape: [[12, 12, 1]]
      shifts_list: [[[0, 0, 0], [6, 6, 0]]]
    set_info: [[36, 4]]  # the pillars in a set, and the blocks
    d_model: [192]
    nhead: [8]
    dim_feedforward: [384]
    USE_CHECKPOINT: true
  MAP_TO_BEV: {NAME: PointPillarScatter3d}
  BACKBONE_2D:
    NAME: BaseBEVResBackbone
    NUM_FILTERS: [128, 128, 256]
    LAYER_NUMS: [1, 2, 2]
    LAYER_STRIDES: [1, 2, 2]
    NUM_UPSAMPLE_FILTERS: [128, 128, 128]
    UPSAMPLE_STRIDES: [1, 2, 4]
  DENSE_HEAD: {IOU_REG_LOSS: true}

OPTIMIZATION: {NUM_EPOCHS: 24, BATCH_SIZE_PER_GPU: 3, GRAD_NORM_CLIP: 10, LOSS_SCALE_FP16: 32}
