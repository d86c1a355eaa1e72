# A tiny CenterPoint with velocities, for simulated drives.
_BASE_CONFIG_: ../cfgs/nuscenes_models/cbgs_dyn_pp_centerpoint.yaml
CLASS_NAMES: [car, truck]

DATA_CONFIG:
  MAX_SWEEPS: 3
  POINT_CLOUD_RANGE: [-32, -32, -3, 32, 32, 1]
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [1, 1, 4]}

MODEL:
  VFE: {NUM_FILTERS: [8]}
  BACKBONE_2D: {NUM_FILTERS: [8], LAYER_NUMS: [0], LAYER_STRIDES: [2], NUM_UPSAMPLE_FILTERS: [], UPSAMPLE_STRIDES: []}
  DENSE_HEAD: {CLASS_NAMES_EACH_HEAD: null, SHARED_CONV_CHANNEL: 8}

OPTIMIZATION: {NUM_EPOCHS: 1}
