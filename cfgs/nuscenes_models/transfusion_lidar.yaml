# TransFusion-L (Bai et al., 2022): a transformer layer turns a heatmap's peaks into boxes, with no NMS.
CLASS_NAMES: [car, truck, construction_vehicle, bus, trailer, barrier, motorcycle, bicycle, pedestrian, traffic_cone]

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/nuscenes_fine_dataset.yaml

MODEL:
  NAME: TransFusion
  VFE: {NAME: MeanVFE}
  BACKBONE_3D: {NAME: VoxelResBackBone8x, USE_BIAS: false}
  MAP_TO_BEV: {NAME: HeightCompression}
  BACKBONE_2D:
    NAME: BaseBEVBackbone
    NUM_FILTERS: [128, 256]
    LAYER_NUMS: [5, 5]
    LAYER_STRIDES: [1, 2]
    NUM_UPSAMPLE_FILTERS: [256, 256]
    UPSAMPLE_STRIDES: [1, 2]
    USE_CONV_FOR_NO_STRIDE: true
  DENSE_HEAD:
    NAME: TransFusionHead
    NUM_PROPOSALS: 200
    SEPARATE_HEAD_CFG: {HEAD_ORDER: [center, height, dim, rot, vel]}
    TARGET_ASSIGNER_CONFIG: {DATASET: nuScenes}  # pedestrians and cones may then stand in neighbouring cells
    LOSS_CONFIG:
      LOSS_WEIGHTS: {code_weights: [1, 1, 1, 1, 1, 1, 1, 1, 0.2, 0.2]}
    POST_PROCESSING: {POST_CENTER_RANGE: [-61.2, -61.2, -10, 61.2, 61.2, 10]}

OPTIMIZATION:
  NUM_EPOCHS: 20
  BATCH_SIZE_PER_GPU: 4
  OPTIMIZER: adam_onecycle
  LR: 0.001
  WEIGHT_DECAY: 0.01
  BETAS: [0.9, 0.999]
  MOMS: [0.9, 0.8052631]
  GRAD_NORM_CLIP: 35

HOOK:  # the last epochs see only real scenes
  DisableAugmentationHook: {DISABLE_AUG_LIST: [gt_sampling], NUM_LAST_EPOCHS: 5}
