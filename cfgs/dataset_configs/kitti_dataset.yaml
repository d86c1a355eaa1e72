# KITTI's 3D object benchmark. Metres and radians; x is forward, y left and z up.
DATASET: KittiDataset
DATA_PATH: data/kitti
DATA_SPLIT: {train: train, test: val}  # lists in ImageSets/; `test: test` reads testing/

POINT_CLOUD_RANGE: [0, -40, -3, 70.4, 40, 1]
FOV_POINTS_ONLY: true  # only what the camera sees is labelled

DATA_AUGMENTOR:
  AUG_CONFIG_LIST:
    - NAME: gt_sampling
      SAMPLE_GROUPS: {Car: 20, Pedestrian: 15, Cyclist: 15}
      LIMIT_WHOLE_SCENE: true  # those counts include the scene's own objects
      USE_ROAD_PLANE: true  # where training/planes/ has one
      PREPARE:
        filter_by_min_points: {Car: 5, Pedestrian: 5, Cyclist: 5}
        filter_by_difficulty: [-1]  # beyond "hard"
    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
    - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
    - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}

DATA_PROCESSOR:
  - NAME: mask_points_and_boxes_outside_range
  - NAME: shuffle_points
  - NAME: transform_points_to_voxels
    VOXEL_SIZE: [0.05, 0.05, 0.1]
    MAX_POINTS_PER_VOXEL: 5
    MAX_NUMBER_OF_VOXELS: {train: 16000, test: 40000}
