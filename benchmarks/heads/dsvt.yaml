_BASE_CONFIG_: center.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.5, 0.5, 4]}

MODEL:
  VFE: {NAME: DynamicVoxelVFE, NUM_FILTERS: [48]}
  BACKBONE_3D:
    NAME: DSVT
    INPUT_LAYER:
      window_shape: [[8, 8, 1]]
      shifts_list: [[[0, 0, 0], [4, 4, 0]]]
    set_info: [[24, 2]]
    d_model: [48]
    nhead: [3]
    dim_feedforward: [96]
  MAP_TO_BEV: {NAME: PointPillarScatter3d}
  BACKBONE_2D: {NAME: BaseBEVResBackbone, LAYER_NUMS: [0, 1], LAYER_STRIDES: [1, 2]}
  DENSE_HEAD:
    IOU_REG_LOSS: true
    SEPARATE_HEAD_CFG:
      HEAD_DICT:
        iou: {rectify: true, rectifier: 0.68}
