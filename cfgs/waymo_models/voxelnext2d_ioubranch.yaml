# VoxelNeXt on pillars, with 2D sparse convolutions throughout.
_BASE_CONFIG_: voxelnext_ioubranch_large.yaml

MODEL:
  VFE: {NAME: DynamicPillarVFESimple2D, NUM_FILTERS: [32]}
  BACKBONE_3D:
    NAME: VoxelResBackBone8xVoxelNeXt2D
    SPCONV_KERNEL_SIZES: [3, 3, 3, 3]
    CHANNELS: null
    OUT_CHANNEL: null
