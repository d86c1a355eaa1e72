# nuScenes. In its LiDAR frame x is right, y forward and z up. Boxes have velocities.
DATASET: NuScenesDataset
DATA_PATH: data/nuscenes
VERSION: v1.0-trainval  # or v1.0-mini, v1.0-test

POINT_CLOUD_RANGE: [-51.2, -51.2, -5, 51.2, 51.2, 3]
MAX_SWEEPS: 10
BALANCED_RESAMPLING: true  # rare classes are drawn as often as common ones
FILTER_MIN_POINTS_IN_GT: 1
SET_NAN_VELOCITY_TO_ZEROS: true

DATA_AUGMENTOR:
  AUG_CONFIG_LIST:
    - NAME: gt_sampling
      LIMIT_WHOLE_SCENE: true
      SAMPLE_GROUPS:
        {car: 2, truck: 3, construction_vehicle: 7, bus: 4, trailer: 6,
         barrier: 2, motorcycle: 6, bicycle: 6, pedestrian: 2, traffic_cone: 2}
      PREPARE: {filter_by_min_points: 5}
    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
    - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.3925}
    - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}

DATA_PROCESSOR:
  - NAME: mask_points_and_boxes_outside_range
  - {NAME: shuffle_points, SHUFFLE_ENABLED: {train: true, test: true}}  # or the caps would favour the key scan
  - NAME: transform_points_to_voxels
    VOXEL_SIZE: [0.1, 0.1, 0.2]
    MAX_POINTS_PER_VOXEL: 10
    MAX_NUMBER_OF_VOXELS: {train: 60000, test: 60000}
