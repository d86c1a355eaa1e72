# Waymo as the recent models train on it: every frame, one more augmentation, and no cap on the points.
# A model adds its range and its DATA_PROCESSOR.
_BASE_CONFIG_: waymo_dataset.yaml

SAMPLED_INTERVAL: {train: 1}
POINTS_TANH_DIM: [3, 4]  # the elongation too

DATA_AUGMENTOR:
  AUG_CONFIG_LIST:
    - NAME: gt_sampling
      LIMIT_WHOLE_SCENE: true
      SAMPLE_GROUPS: {Vehicle: 15, Pedestrian: 10, Cyclist: 10}
      PREPARE:
        filter_by_min_points: {Vehicle: 5, Pedestrian: 10, Cyclist: 10}
    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
    - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
    - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}
    - {NAME: random_world_translation, NOISE_TRANSLATE_STD: [0.5, 0.5, 0.5]}
