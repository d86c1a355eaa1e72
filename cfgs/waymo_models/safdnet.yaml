# SAFDNet (Zhang et al., 2024): HEDNet without a dense map. Features spread to the objects' centres instead.
_BASE_CONFIG_: hednet.yaml

MODEL:
  BACKBONE_3D:
    NAME: SparseHEDNet
    SED_NUM_LAYERS: 1
    SED_NUM_SBB: [4, 2, 2]
    GROUP_CLASS_NAMES: [[Vehicle], [Pedestrian, Cyclist]]
    GREOUP_POOLING_KERNEL_SIZE: [7, 3, 3]  # in cells of 0.64 m; the last is for the background
  DENSE_HEAD: {NAME: SparseCenterHead}
