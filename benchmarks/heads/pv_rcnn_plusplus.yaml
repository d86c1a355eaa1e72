_BASE_CONFIG_: anchor_single.yaml

MODEL:
  DENSE_HEAD:
    NAME: CenterHead
    SHARED_CONV_CHANNEL: 24
    USE_DIRECTION_CLASSIFIER: null
    ANCHOR_GENERATOR_CONFIG: null
    LOSS_CONFIG:
      LOSS_WEIGHTS: {dir_weight: null, code_weights: null}
    POST_PROCESSING:
      MAX_OBJ_PER_SAMPLE: 100
      NMS_CONFIG: {NMS_THRESH: 0.7}
  PFE:
    NAME: VoxelSetAbstraction
    SAMPLE_METHOD: SPC
    NUM_KEYPOINTS: 512
    NUM_OUTPUT_FEATURES: 16
    FEATURES_SOURCE: [bev, x_conv3]
    SA_LAYER:
      x_conv3:
        NAME: VectorPoolAggregationModuleMSG
        LOCAL_AGGREGATION_TYPE: local_interpolation
        FILTER_NEIGHBOR_WITH_ROI: true
        NUM_REDUCED_CHANNELS: 16
        NUM_CHANNELS_OF_LOCAL_AGGREGATION: 8
        NUM_GROUPS: 1
        GROUP_CFG_0: {MAX_NEIGHBOR_DISTANCE: 1.2, NUM_LOCAL_VOXEL: [2, 2, 2], POST_MLPS: [32]}
        MSG_POST_MLPS: [32]
  POINT_HEAD: {NAME: PointHeadSimple, CLS_FC: [32]}
  ROI_HEAD:
    NAME: PVRCNNHead
    SHARED_FC: [128]
    CLS_FC: [64]
    REG_FC: [64]
    DP_RATIO: 0
    TARGET_CONFIG: {ROI_PER_IMAGE: 48}
    ROI_GRID_POOL:
      NAME: VectorPoolAggregationModuleMSG
      GRID_SIZE: 3
      LOCAL_AGGREGATION_TYPE: voxel_random_choice
      NUM_CHANNELS_OF_LOCAL_AGGREGATION: 8
      NUM_GROUPS: 1
      GROUP_CFG_0: {MAX_NEIGHBOR_DISTANCE: 1.2, NUM_LOCAL_VOXEL: [3, 3, 3], POST_MLPS: [32]}
      MSG_POST_MLPS: [32]
