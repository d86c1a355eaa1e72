# The Waymo Open Dataset. In its vehicle frame x is forward, y left and z up from the ground.
DATASET: WaymoDataset
DATA_PATH: data/waymo

POINT_CLOUD_RANGE: [-75.2, -75.2, -2, 75.2, 75.2, 4]
SAMPLED_INTERVAL: {train: 5}  # a fifth of the frames, as is usual for comparing models; 1 trains on all
FILTER_EMPTY_BOXES_FOR_TRAIN: true
DISABLE_NLZ_FLAG_ON_POINTS: true  # keeps the points in no-label zones

DATA_AUGMENTOR:
  AUG_CONFIG_LIST:
    - NAME: gt_sampling
      LIMIT_WHOLE_SCENE: true
      SAMPLE_GROUPS: {Vehicle: 15, Pedestrian: 10, Cyclist: 10}
      PREPARE: {filter_by_min_points: 5}
    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
    - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
    - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}

DATA_PROCESSOR:
  - NAME: mask_points_and_boxes_outside_range
  - {NAME: shuffle_points, SHUFFLE_ENABLED: {train: true, test: true}}  # or the caps would favour the top LiDAR
  - NAME: transform_points_to_voxels
    VOXEL_SIZE: [0.1, 0.1, 0.15]
    MAX_POINTS_PER_VOXEL: 5
    MAX_NUMBER_OF_VOXELS: {train: 150000, test: 150000}
