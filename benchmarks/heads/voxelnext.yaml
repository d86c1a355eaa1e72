_BASE_CONFIG_: center.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.125, 0.125, 0.25]
      MAX_POINTS_PER_VOXEL: 5
      MAX_NUMBER_OF_VOXELS: {train: 16000, test: 40000}

MODEL:
  VFE: {NAME: MeanVFE, NUM_FILTERS: null}
  BACKBONE_3D: {NAME: VoxelResBackBone8xVoxelNeXt, CHANNELS: [16, 16, 32, 48, 48], OUT_CHANNEL: 48}
  MAP_TO_BEV: null
  BACKBONE_2D: null
  DENSE_HEAD: {NAME: VoxelNeXtHead, SHARED_CONV_CHANNEL: null}
