_BASE_CONFIG_: center.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.125, 0.125, 0.16]}

MODEL:
  VFE: {NAME: DynamicVoxelVFE, NUM_FILTERS: [16]}
  BACKBONE_3D:
    NAME: SparseHEDNet
    SED_FEATURE_DIM: 32
    SED_NUM_LAYERS: 1
    SED_NUM_SBB: [1, 1, 1]
    AFD_FEATURE_DIM: 48
    AFD_NUM_SBB: [1, 1, 1]
    GROUP_CLASS_NAMES: [[Car]]
    GREOUP_POOLING_KERNEL_SIZE: [5, 1]
  MAP_TO_BEV: null
  BACKBONE_2D: null
  DENSE_HEAD:
    NAME: SparseCenterHead
    SHARED_CONV_CHANNEL: null
    SEPARATE_HEAD_CFG:
      HEAD_DICT:
        iou: {rectify: true, rectifier: 0.68}
