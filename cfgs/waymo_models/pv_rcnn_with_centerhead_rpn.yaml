# PV-RCNN (Shi et al., 2020). The centre head's detections are its RoIs.
_BASE_CONFIG_: centerpoint.yaml

MODEL:
  NAME: PVRCNN
  BACKBONE_3D: {NAME: VoxelBackBone8x}
  PFE:
    NAME: VoxelSetAbstraction
    NUM_KEYPOINTS: 4096
    NUM_OUTPUT_FEATURES: 90
    FEATURES_SOURCE: [bev, raw_points, x_conv3, x_conv4]
    SA_LAYER:
      raw_points: {POOL_RADIUS: [0.4, 0.8], NSAMPLE: [16, 16], MLPS: [[16, 16], [16, 16]]}
      x_conv3: {POOL_RADIUS: [1.2, 2.4], NSAMPLE: [16, 32], MLPS: [[64, 64], [64, 64]]}
      x_conv4: {POOL_RADIUS: [2.4, 4.8], NSAMPLE: [16, 32], MLPS: [[64, 64], [64, 64]]}
  POINT_HEAD: {NAME: PointHeadSimple, USE_POINT_FEATURES_BEFORE_FUSION: true}
  ROI_HEAD:
    NAME: PVRCNNHead
    ROI_GRID_POOL: {POOL_RADIUS: [0.8, 1.6], NSAMPLE: [16, 16], MLPS: [[64, 64], [64, 64]]}
  POST_PROCESSING:
    NMS_CONFIG: {NMS_THRESH: 0.7}

OPTIMIZATION: {BATCH_SIZE_PER_GPU: 2, LR: 0.01, WEIGHT_DECAY: 0.001}
