# Enough to prepare the infos and the object database.
CLASS_NAMES: [car]
DATA_CONFIG:
  DATASET: NuScenesDataset
  DATA_PATH: nuscenes
  MAX_SWEEPS: 2
  POINT_CLOUD_RANGE: [-32, -32, -5, 32, 32, 3]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - {NAME: gt_sampling, SAMPLE_GROUPS: {car: 4}}
  DATA_PROCESSOR:
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.5, 0.5, 8]}
