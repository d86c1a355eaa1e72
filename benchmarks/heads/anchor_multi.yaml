_BASE_CONFIG_: anchor_single.yaml

MODEL:
  DENSE_HEAD:
    NAME: AnchorHeadMulti
    SHARED_CONV_NUM_FILTER: 32
    RPN_HEAD_CFGS: [{HEAD_CLS_NAME: [Car]}]
    SEPARATE_REG_CONFIG: {NUM_MIDDLE_FILTER: 16, REG_LIST: ["reg:3", "size:3", "angle:1"]}
