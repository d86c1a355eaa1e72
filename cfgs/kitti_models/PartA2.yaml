# Part-A2 (Shi et al., 2020): SECOND with a decoder back to the voxels, whose predicted parts a second stage pools.
_BASE_CONFIG_: second.yaml

MODEL:
  NAME: PartA2Net
  BACKBONE_3D: {NAME: UNetV2}
  DENSE_HEAD:
    ANCHOR_GENERATOR_CONFIG:  # as SECOND's, but all stand on the ground
      - class_name: Car
        anchor_sizes: [[3.9, 1.6, 1.56]]
        anchor_bottom_heights: [-1.78]
        matched_threshold: 0.6
        unmatched_threshold: 0.45
      - class_name: Pedestrian
        anchor_sizes: [[0.8, 0.6, 1.73]]
        anchor_bottom_heights: [-1.78]
        matched_threshold: 0.5
        unmatched_threshold: 0.35
      - class_name: Cyclist
        anchor_sizes: [[1.76, 0.6, 1.73]]
        anchor_bottom_heights: [-1.78]
        matched_threshold: 0.5
        unmatched_threshold: 0.35
  POINT_HEAD: {NAME: PointIntraPartOffsetHead, CLASS_AGNOSTIC: true, CLS_FC: []}
  ROI_HEAD:
    NAME: PartA2FCHead
    SHARED_FC: [256, 256, 256]
    NMS_CONFIG:  # of the proposals
      TRAIN: {NMS_PRE_MAXSIZE: 9000, NMS_THRESH: 0.8, NMS_POST_MAXSIZE: 512}
      TEST: {NMS_PRE_MAXSIZE: 1024, NMS_THRESH: 0.7, NMS_POST_MAXSIZE: 100}
    TARGET_CONFIG: {REG_FG_THRESH: 0.65}
  POST_PROCESSING:
    NMS_CONFIG: {NMS_THRESH: 0.1}

OPTIMIZATION: {LR: 0.01}
