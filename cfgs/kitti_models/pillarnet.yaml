# PillarNet (Shi, Li and Ma, 2022): a sparse 2D encoder on fine pillars, with SECOND's head.
_BASE_CONFIG_: second.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - NAME: transform_points_to_voxels_placeholder
      VOXEL_SIZE: [0.05, 0.05, 0.1]  # the height only shifts a feature; OpenPCDet's checkpoints expect this one

MODEL:
  NAME: PillarNet
  VFE: {NAME: DynamicPillarVFESimple2D, NUM_FILTERS: [32]}
  BACKBONE_3D: {NAME: PillarBackBone8x}
  MAP_TO_BEV: null
  BACKBONE_2D:
    NAME: BaseBEVBackboneV1
    NUM_FILTERS: [256, 256]
    NUM_UPSAMPLE_FILTERS: [128, 128]
