# Lyft Level 5, which has nuScenes' tables. ImageSets/train.txt and val.txt list scene names.
_BASE_CONFIG_: nuscenes_dataset.yaml
DATASET: LyftDataset
DATA_PATH: data/lyft
VERSION: v1.01-train

POINT_CLOUD_RANGE: [-80, -80, -5, 80, 80, 3]
MAX_SWEEPS: 5
PRED_VELOCITY: false
BALANCED_RESAMPLING: false

DATA_AUGMENTOR:
  AUG_CONFIG_LIST:
    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
    - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.3925}
    - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}
