# nuScenes with finer voxels, a wider range and stronger augmentation.
_BASE_CONFIG_: nuscenes_dataset.yaml

POINT_CLOUD_RANGE: [-54, -54, -5, 54, 54, 3]

DATA_AUGMENTOR:
  AUG_CONFIG_LIST:
    - NAME: gt_sampling
      LIMIT_WHOLE_SCENE: true
      SAMPLE_GROUPS:
        {car: 2, truck: 3, construction_vehicle: 7, bus: 4, trailer: 6,
         barrier: 2, motorcycle: 6, bicycle: 6, pedestrian: 2, traffic_cone: 2}
      PREPARE: {filter_by_min_points: 5}
    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
    - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
    - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.9, 1.1]}
    - {NAME: random_world_translation, NOISE_TRANSLATE_STD: 0.5}

DATA_PROCESSOR:
  - NAME: mask_points_and_boxes_outside_range
  - {NAME: shuffle_points, SHUFFLE_ENABLED: {train: true, test: true}}
  - NAME: transform_points_to_voxels
    VOXEL_SIZE: [0.075, 0.075, 0.2]
    MAX_POINTS_PER_VOXEL: 10
    MAX_NUMBER_OF_VOXELS: {train: 120000, test: 160000}
