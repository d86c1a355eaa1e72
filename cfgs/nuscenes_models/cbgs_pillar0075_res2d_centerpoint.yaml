# PillarNet (Shi, Li and Ma, 2022) with residual units and CenterPoint's head.
_BASE_CONFIG_: cbgs_voxel0075_res3d_centerpoint.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - NAME: transform_points_to_voxels_placeholder
      VOXEL_SIZE: [0.075, 0.075, 0.2]  # the height only shifts a feature; OpenPCDet's checkpoints expect this one

MODEL:
  NAME: PillarNet
  VFE: {NAME: DynamicPillarVFESimple2D, NUM_FILTERS: [32]}
  BACKBONE_3D: {NAME: PillarRes18BackBone8x}
  MAP_TO_BEV: null
  BACKBONE_2D: {NAME: BaseBEVBackboneV1, NUM_FILTERS: [256, 256], NUM_UPSAMPLE_FILTERS: [128, 128]}
