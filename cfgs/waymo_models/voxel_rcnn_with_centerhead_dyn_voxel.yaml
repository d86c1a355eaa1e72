# Voxel R-CNN (Deng et al., 2021) on uncapped voxels. The centre head's detections are its RoIs.
_BASE_CONFIG_: centerpoint.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.1, 0.1, 0.15]}

MODEL:
  NAME: VoxelRCNN
  VFE: {NAME: DynMeanVFE}
  BACKBONE_3D: {NAME: VoxelBackBone8x}
  ROI_HEAD:
    NAME: VoxelRCNNHead
    ROI_GRID_POOL:
      POOL_LAYERS:
        x_conv2: {POOL_RADIUS: [0.4], QUERY_RANGES: [[3, 3, 2]], NSAMPLE: [16], MLPS: [[64, 64]]}
        x_conv3: {POOL_RADIUS: [0.8], QUERY_RANGES: [[3, 3, 2]], NSAMPLE: [16], MLPS: [[64, 64]]}
        x_conv4: {POOL_RADIUS: [1.6], QUERY_RANGES: [[3, 3, 2]], NSAMPLE: [16], MLPS: [[64, 64]]}
  POST_PROCESSING:
    NMS_CONFIG: {NMS_THRESH: 0.7}

OPTIMIZATION: {LR: 0.01, WEIGHT_DECAY: 0.001}
