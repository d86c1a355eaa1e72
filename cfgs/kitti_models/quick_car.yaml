# Cars from a few dozen frames, in minutes on a CPU: the starter model, fine-tuned. It is what `pcdet init` writes.
CLASS_NAMES: [Car]

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/kitti_dataset.yaml
  POINT_CLOUD_RANGE: [0, -40, -3.2, 70.4, 40, 1.6]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - {NAME: gt_sampling, SAMPLE_GROUPS: {Car: 15}, PREPARE: {filter_by_min_points: 5}}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.4}
      - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}
      - {NAME: random_world_translation, NOISE_TRANSLATE_STD: 0.2}
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - NAME: shuffle_points
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.1, 0.1, 0.1]
      MAX_POINTS_PER_VOXEL: 5
      MAX_NUMBER_OF_VOXELS: {train: 60000, test: 120000}

MODEL:
  PRETRAINED: starter
  VFE: {NAME: MeanVFE}
  BACKBONE_3D: {NAME: SparsePyramid}
  DENSE_HEAD: {NAME: VotingHead, TEST_FLIPS: [x]}

OPTIMIZATION:
  NUM_EPOCHS: 8
  BATCH_SIZE_PER_GPU: 2
  OPTIMIZER: muon_onecycle
  LR: 0.003
  PCT_START: 0.15
  WEIGHT_DECAY: 0.01
  GRAD_NORM_CLIP: 10
