# ONCE. In its LiDAR frame x is left, y back and z up.
DATASET: ONCEDataset
DATA_PATH: data/once

POINT_CLOUD_RANGE: [-75.2, -75.2, -5, 75.2, 75.2, 3]

DATA_AUGMENTOR:
  AUG_CONFIG_LIST:
    - NAME: gt_sampling
      LIMIT_WHOLE_SCENE: true
      SAMPLE_GROUPS: {Car: 1, Bus: 4, Truck: 3, Pedestrian: 2, Cyclist: 2}
      PREPARE: {filter_by_min_points: 5}
    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
    - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
    - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}

DATA_PROCESSOR:
  - NAME: mask_points_and_boxes_outside_range
  - NAME: shuffle_points
  - NAME: transform_points_to_voxels
    VOXEL_SIZE: [0.1, 0.1, 0.2]
    MAX_POINTS_PER_VOXEL: 5
    MAX_NUMBER_OF_VOXELS: {train: 60000, test: 60000}
