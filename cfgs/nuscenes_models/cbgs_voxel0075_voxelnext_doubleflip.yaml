# The same model. Evaluation averages its answers to a frame and to three mirror images.
_BASE_CONFIG_: cbgs_voxel0075_voxelnext.yaml

MODEL:
  DENSE_HEAD: {DOUBLE_FLIP: true}
