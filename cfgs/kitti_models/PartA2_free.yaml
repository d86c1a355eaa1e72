# Part-A2 without anchors and without a bird's-eye map: every voxel proposes a box.
_BASE_CONFIG_: PartA2.yaml

MODEL:
  BACKBONE_3D: {RETURN_ENCODED_TENSOR: false}
  MAP_TO_BEV: null
  BACKBONE_2D: null
  DENSE_HEAD: null
  POINT_HEAD:
    CLASS_AGNOSTIC: false
    CLS_FC: [128, 128]
    PART_FC: [128, 128]
    REG_FC: [128, 128]
    TARGET_CONFIG:
      BOX_CODER: PointResidualCoder
      BOX_CODER_CONFIG:
        mean_size: [[3.9, 1.6, 1.56], [0.8, 0.6, 1.73], [1.76, 0.6, 1.73]]
  ROI_HEAD:
    DISABLE_PART: true
    SEG_MASK_SCORE_THRESH: 0
    NMS_CONFIG:
      TEST: {NMS_PRE_MAXSIZE: 9000, NMS_THRESH: 0.85}

OPTIMIZATION: {LR: 0.003}
