# VoxelNeXt (Chen et al., 2023): sparse from the voxels to the boxes.
_BASE_CONFIG_: cbgs_voxel0075_res3d_centerpoint.yaml

DATA_CONFIG:
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - {NAME: gt_sampling, SAMPLE_GROUPS: 2, LIMIT_WHOLE_SCENE: true, PREPARE: {filter_by_min_points: 5}}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
      - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.9, 1.1]}
      - {NAME: random_world_translation, NOISE_TRANSLATE_STD: 0.5}

MODEL:
  NAME: VoxelNeXt
  BACKBONE_3D: {NAME: VoxelResBackBone8xVoxelNeXt}
  MAP_TO_BEV: null
  BACKBONE_2D: null
  DENSE_HEAD: {NAME: VoxelNeXtHead, KERNEL_SIZE_HEAD: 1}
