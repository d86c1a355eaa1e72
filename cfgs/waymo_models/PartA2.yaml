# Part-A2 (Shi et al., 2020): SECOND with a decoder back to the voxels, whose predicted parts a second stage pools.
_BASE_CONFIG_: second.yaml

MODEL:
  NAME: PartA2Net
  BACKBONE_3D: {NAME: UNetV2}
  POINT_HEAD: {NAME: PointIntraPartOffsetHead, CLASS_AGNOSTIC: true, CLS_FC: []}
  ROI_HEAD:
    NAME: PartA2FCHead
    ROI_AWARE_POOL: {POOL_SIZE: 10}
    SHARED_FC: [256, 256, 256]
    NMS_CONFIG:  # of the proposals
      TRAIN: {NMS_PRE_MAXSIZE: 9000, NMS_THRESH: 0.8, NMS_POST_MAXSIZE: 512}
      TEST: {NMS_PRE_MAXSIZE: 4096, NMS_THRESH: 0.85, NMS_POST_MAXSIZE: 300}
    TARGET_CONFIG: {REG_FG_THRESH: 0.65}

OPTIMIZATION: {BATCH_SIZE_PER_GPU: 2, LR: 0.01}
