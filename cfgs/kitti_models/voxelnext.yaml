# VoxelNeXt (Chen et al., 2023): sparse from the voxels to the boxes. The settings are not tuned for KITTI.
_BASE_CONFIG_: centerpoint.yaml

MODEL:
  NAME: VoxelNeXt
  BACKBONE_3D: {NAME: VoxelResBackBone8xVoxelNeXt}
  MAP_TO_BEV: null
  BACKBONE_2D: null
  DENSE_HEAD: {NAME: VoxelNeXtHead}
