# Argoverse 2. In its vehicle frame x is forward, y left and z up. Intensities go from 0 to 255.
DATASET: Argo2Dataset
DATA_PATH: data/argo2

POINT_CLOUD_RANGE: [-200, -200, -20, 200, 200, 20]

DATA_AUGMENTOR:
  AUG_CONFIG_LIST:
    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
    - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
    - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}

DATA_PROCESSOR:
  - NAME: mask_points_and_boxes_outside_range
  - {NAME: shuffle_points, SHUFFLE_ENABLED: {train: true, test: true}}
  - NAME: transform_points_to_voxels
    VOXEL_SIZE: [0.1, 0.1, 0.2]
    MAX_POINTS_PER_VOXEL: 20
    MAX_NUMBER_OF_VOXELS: {train: 120000, test: 160000}
