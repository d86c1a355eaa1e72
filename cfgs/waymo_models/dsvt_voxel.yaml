# DSVT on voxels: four stages, between which attention merges the 32 slices along z into one.
_BASE_CONFIG_: dsvt_pillar.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.32, 0.32, 0.1875]}

MODEL:
  BACKBONE_3D:
    INPUT_LAYER:
      downsample_stride: [[1, 1, 4], [1, 1, 4], [1, 1, 2]]
      window_shape: [[12, 12, 32], [12, 12, 8], [12, 12, 2], [12, 12, 1]]
      shifts_list:
        - [[0, 0, 0], [6, 6, 0]]
        - [[0, 0, 0], [6, 6, 0]]
        - [[0, 0, 0], [6, 6, 0]]
        - [[0, 0, 0], [6, 6, 0]]
    set_info: [[48, 1], [48, 1], [48, 1], [48, 1]]
    d_model: [192, 192, 192, 192]
    nhead: [8, 8, 8, 8]
    dim_feedforward: [384, 384, 384, 384]
    USE_CHECKPOINT: false
