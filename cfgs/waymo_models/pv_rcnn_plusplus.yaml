# PV-RCNN++ (Shi et al., 2022): keypoints only near the centre head's detections, and vector pooling.
_BASE_CONFIG_: centerpoint.yaml

MODEL:
  NAME: PVRCNNPlusPlus
  BACKBONE_3D: {NAME: VoxelBackBone8x}
  PFE:
    NAME: VoxelSetAbstraction
    SAMPLE_METHOD: SPC
    NUM_KEYPOINTS: 4096
    NUM_OUTPUT_FEATURES: 90
    FEATURES_SOURCE: [bev, raw_points, x_conv3, x_conv4]
    SA_LAYER:
      raw_points:
        NAME: VectorPoolAggregationModuleMSG
        LOCAL_AGGREGATION_TYPE: local_interpolation
        FILTER_NEIGHBOR_WITH_ROI: true
        RADIUS_OF_NEIGHBOR_WITH_ROI: 2.4
        NUM_GROUPS: 2
        GROUP_CFG_0: {MAX_NEIGHBOR_DISTANCE: 0.2, NUM_LOCAL_VOXEL: [2, 2, 2], POST_MLPS: [32, 32]}
        GROUP_CFG_1: {MAX_NEIGHBOR_DISTANCE: 0.4, NUM_LOCAL_VOXEL: [3, 3, 3], POST_MLPS: [32, 32]}
        MSG_POST_MLPS: [32]
      x_conv3:
        NAME: VectorPoolAggregationModuleMSG
        LOCAL_AGGREGATION_TYPE: local_interpolation
        FILTER_NEIGHBOR_WITH_ROI: true
        RADIUS_OF_NEIGHBOR_WITH_ROI: 4.0
        NUM_REDUCED_CHANNELS: 32
        NUM_GROUPS: 2
        GROUP_CFG_0: {MAX_NEIGHBOR_DISTANCE: 1.2, NUM_LOCAL_VOXEL: [3, 3, 3], POST_MLPS: [64, 64]}
        GROUP_CFG_1: {MAX_NEIGHBOR_DISTANCE: 2.4, NUM_LOCAL_VOXEL: [3, 3, 3], POST_MLPS: [64, 64]}
        MSG_POST_MLPS: [128]
      x_conv4:
        NAME: VectorPoolAggregationModuleMSG
        LOCAL_AGGREGATION_TYPE: local_interpolation
        FILTER_NEIGHBOR_WITH_ROI: true
        RADIUS_OF_NEIGHBOR_WITH_ROI: 6.4
        NUM_REDUCED_CHANNELS: 32
        NUM_GROUPS: 2
        GROUP_CFG_0: {MAX_NEIGHBOR_DISTANCE: 2.4, NUM_LOCAL_VOXEL: [3, 3, 3], POST_MLPS: [64, 64]}
        GROUP_CFG_1: {MAX_NEIGHBOR_DISTANCE: 4.8, NUM_LOCAL_VOXEL: [3, 3, 3], POST_MLPS: [64, 64]}
        MSG_POST_MLPS: [128]
  POINT_HEAD: {NAME: PointHeadSimple, USE_POINT_FEATURES_BEFORE_FUSION: true}
  ROI_HEAD:
    NAME: PVRCNNHead
    ROI_GRID_POOL:
      NAME: VectorPoolAggregationModuleMSG
      LOCAL_AGGREGATION_TYPE: voxel_random_choice
      NUM_REDUCED_CHANNELS: 30
      NUM_GROUPS: 2
      GROUP_CFG_0: {MAX_NEIGHBOR_DISTANCE: 0.8, NUM_LOCAL_VOXEL: [3, 3, 3], POST_MLPS: [64, 64]}
      GROUP_CFG_1: {MAX_NEIGHBOR_DISTANCE: 1.6, NUM_LOCAL_VOXEL: [3, 3, 3], POST_MLPS: [64, 64]}
      MSG_POST_MLPS: [128]
  POST_PROCESSING:
    NMS_CONFIG: {NMS_THRESH: 0.7}

OPTIMIZATION: {BATCH_SIZE_PER_GPU: 2, LR: 0.01, WEIGHT_DECAY: 0.001}
