# Waymo with three earlier scans merged into each frame, and with velocities.
_BASE_CONFIG_: waymo_dataset.yaml

SEQUENCE_CONFIG: {SAMPLE_OFFSET: [-3, 0]}
TRAIN_WITH_SPEED: true
POINT_FEATURE_ENCODING:
  src_feature_list: [x, y, z, intensity, elongation, timestamp]
  used_feature_list: [x, y, z, intensity, elongation, timestamp]

DATA_PROCESSOR:
  - NAME: mask_points_and_boxes_outside_range
  - {NAME: shuffle_points, SHUFFLE_ENABLED: {train: true, test: true}}
  - NAME: transform_points_to_voxels
    VOXEL_SIZE: [0.1, 0.1, 0.15]
    MAX_POINTS_PER_VOXEL: 5
    MAX_NUMBER_OF_VOXELS: {train: 180000, test: 400000}
