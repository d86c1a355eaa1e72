# HEDNet (Zhang et al., 2023): encoder-decoder blocks, first sparse and then dense, under a centre head.
CLASS_NAMES: [Vehicle, Pedestrian, Cyclist]

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/waymo_dataset_all_frames.yaml
  POINT_CLOUD_RANGE: [-75.52, -75.52, -2, 75.52, 75.52, 4]
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.08, 0.08, 0.15]}

MODEL:
  NAME: CenterPoint
  VFE: {NAME: DynamicVoxelVFE, NUM_FILTERS: [64, 64]}
  BACKBONE_3D: {NAME: HEDNet}
  DENSE_HEAD:
    NAME: CenterHead
    BN_EPS: 0.001
    BN_MOM: 0.01
    SEPARATE_HEAD_CFG:
      HEAD_DICT:
        iou: {rectify: true, rectifier: [0.68, 0.71, 0.65]}
    POST_PROCESSING:
      POST_CENTER_LIMIT_RANGE: [-80, -80, -10, 80, 80, 10]
      NMS_CONFIG: {NMS_TYPE: class_specific_nms, NMS_THRESH: [0.75, 0.6, 0.55]}

OPTIMIZATION:
  NUM_EPOCHS: 12
  BATCH_SIZE_PER_GPU: 2
  OPTIMIZER: adam_onecycle
  LR: 0.003
  PCT_START: 0.1
  DIV_FACTOR: 100
  WEIGHT_DECAY: 0.05
  GRAD_NORM_CLIP: 35
  LOSS_SCALE_FP16: 4

HOOK:
  DisableAugmentationHook:
    NUM_LAST_EPOCHS: 1
    DISABLE_AUG_LIST:
      [gt_sampling, random_world_flip, random_world_rotation, random_world_scaling, random_world_translation]
