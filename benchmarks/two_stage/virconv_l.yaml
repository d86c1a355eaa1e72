# Its virtual points come from the classical completion.
_BASE_CONFIG_: voxel_rcnn.yaml

DATA_CONFIG:
  VIRTUAL_POINTS: {}
  POINT_FEATURE_ENCODING:
    src_feature_list: [x, y, z, intensity, red, green, blue, tag]
    used_feature_list: [x, y, z, intensity, red, green, blue, tag]
  DATA_PROCESSOR:
    - NAME: discard_virtual_points
    - NAME: mask_points_and_boxes_outside_range
    - NAME: shuffle_points
    - NAME: real_points_first
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.1, 0.1, 0.16]
      MAX_POINTS_PER_VOXEL: 5
      MAX_NUMBER_OF_VOXELS: {train: 24000, test: 24000}

MODEL:
  NAME: VirConv-L
  VFE: {MAX_OF_LAST: true}
  BACKBONE_3D: {NAME: VirConvL8x, NUM_FILTERS: [16, 32, 64, 64]}
  ROI_HEAD:
    NAME: TEDMHead
    COARSE_GRID_SIZE: 3
    LOSS_CONFIG: {LOSS_WEIGHTS: {rcnn_overlap_weight: 1.5}}
  POST_PROCESSING: {BOX_FUSION: {}}
