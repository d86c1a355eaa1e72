CLASS_NAMES: [Car]
DATA_CONFIG:
  DATASET: KittiDataset
  DATA_PATH: /data/sample/kitti
  POINT_CLOUD_RANGE: [0, -16, -3, 32, 16, 1]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
    - NAME: gt_sampling
      SAMPLE_GROUPS: {Car: 4}
    - NAME: random_world_flip
      ALONG_AXIS_LIST: [x]
  DATA_PROCESSOR:
  - {NAME: mask_points_and_boxes_outside_range}
  - {NAME: shuffle_points}
  - NAME: transform_points_to_voxels
    VOXEL_SIZE: [0.25, 0.25, 0.16]
    MAX_POINTS_PER_VOXEL: 3
    MAX_NUMBER_OF_VOXELS: {train: 2000, test: 2000}
MODEL:
  VFE: {NAME: MeanVFE}
  BACKBONE_3D:
    NAME: VoxelBackBone8x
    NUM_FILTERS: [4, 4, 4, 4]
    OUT_CHANNELS: 4
  MAP_TO_BEV: {NAME: HeightCompression}
  BACKBONE_2D:
    NAME: BaseBEVBackbone
    LAYER_NUMS: [0]
    LAYER_STRIDES: [1]
    NUM_FILTERS: [4]
    UPSAMPLE_STRIDES: [1]
    NUM_UPSAMPLE_FILTERS: [4]
  DENSE_HEAD:
    NAME: AnchorHeadSingle
    ANCHOR_GENERATOR_CONFIG:
    - class_name: Car
      anchor_sizes:
      - [4.0, 1.7, 1.5]
      anchor_bottom_heights: [-1.73]
      matched_threshold: 0.4
      unmatched_threshold: 0.3
  POST_PROCESSING:
    SCORE_THRESH: 0.0
    NMS_CONFIG: {NMS_THRESH: 0.01, NMS_POST_MAXSIZE: 3}
OPTIMIZATION: {NUM_EPOCHS: 20, BATCH_SIZE_PER_GPU: 2, OPTIMIZER: adam, LR: 0.01}
