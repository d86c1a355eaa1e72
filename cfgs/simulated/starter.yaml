# The starter model that ships with pcdet. It sees only simulated scenes, which are drawn as training needs them.
CLASS_NAMES: [car, truck, bus, pedestrian, cyclist]

DATA_CONFIG:
  DATASET: SimulatedTown
  FRAMES: {train: 36000, test: 300}
  FIELD_OF_VIEW: 90
  TRAIN_ON_NEGATIVES: true
  POINT_CLOUD_RANGE: [-76.8, -76.8, -4.8, 76.8, 76.8, 8]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 3.1416}
      - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.94, 1.04]}
      - {NAME: random_world_translation, NOISE_TRANSLATE_STD: [0.7, 0.7, 0.5]}
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.1, 0.1, 0.1]
      MAX_POINTS_PER_VOXEL: 5
      MAX_NUMBER_OF_VOXELS: {train: 60000, test: 400000}

MODEL:
  VFE: {NAME: MeanVFE}
  BACKBONE_3D: {NAME: SparsePyramid}
  DENSE_HEAD: {NAME: VotingHead}

OPTIMIZATION:
  NUM_EPOCHS: 1
  BATCH_SIZE_PER_GPU: 4
  OPTIMIZER: muon_onecycle
  LR: 0.006
  PCT_START: 0.05
  WEIGHT_DECAY: 0.04
  GRAD_NORM_CLIP: 10
