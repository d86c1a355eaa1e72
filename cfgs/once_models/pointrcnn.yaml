# PointRCNN (Shi, Wang and Li, 2019), with more points and wider radii than for KITTI's narrow view.
_BASE_CONFIG_: ../kitti_models/pointrcnn.yaml
CLASS_NAMES: [Car, Bus, Truck, Pedestrian, Cyclist]

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/once_dataset.yaml
  FOV_POINTS_ONLY: null
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: sample_points, NUM_POINTS: {train: 60000, test: 60000}}

MODEL:
  BACKBONE_3D:
    SA_CONFIG:
      NPOINTS: [32000, 4000, 500, 256]
      RADIUS: [[0.2, 1], [1, 2], [2, 4], [4, 8]]
  POINT_HEAD:
    TARGET_CONFIG:
      BOX_CODER_CONFIG:
        mean_size: [[4.38, 1.87, 1.59], [11.11, 2.88, 3.41], [7.52, 2.5, 2.62], [0.7, 0.66, 1.69], [2.18, 0.79, 1.43]]
  ROI_HEAD:
    ROI_POINT_POOL: {DEPTH_NORMALIZER: 150.4}
  POST_PROCESSING:
    NMS_CONFIG: {NMS_THRESH: 0.01}

OPTIMIZATION: {BATCH_SIZE_PER_GPU: 4, LR: 0.003}
