# HEDNet (Zhang et al., 2023) under TransFusion's head, as in its paper.
_BASE_CONFIG_: transfusion_lidar.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.075, 0.075, 0.2]}

MODEL:
  VFE: {NAME: DynamicVoxelVFE, NUM_FILTERS: [64, 64]}
  BACKBONE_3D: {NAME: HEDNet, USE_BIAS: null}
  MAP_TO_BEV: null
  BACKBONE_2D: null

OPTIMIZATION: {BATCH_SIZE_PER_GPU: 2}
