# SECOND with a second stage that predicts each box's IoU, as its score.
_BASE_CONFIG_: second.yaml

MODEL:
  NAME: SECONDNetIoU
  ROI_HEAD:
    NAME: SECONDHead
    NMS_CONFIG:  # of the proposals
      TRAIN: {NMS_PRE_MAXSIZE: 9000, NMS_THRESH: 0.8, NMS_POST_MAXSIZE: 512}
      TEST: {NMS_PRE_MAXSIZE: 1024, NMS_THRESH: 0.7, NMS_POST_MAXSIZE: 100}
