# CenterPoint on PointPillars' padded pillars.
_BASE_CONFIG_: cbgs_dyn_pp_centerpoint.yaml

DATA_CONFIG:
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: shuffle_points, SHUFFLE_ENABLED: {train: true, test: true}}
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.2, 0.2, 8]
      MAX_POINTS_PER_VOXEL: 20
      MAX_NUMBER_OF_VOXELS: {train: 30000, test: 40000}

MODEL:
  VFE: {NAME: PillarVFE}
