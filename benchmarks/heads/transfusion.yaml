_BASE_CONFIG_: center.yaml

MODEL:
  DENSE_HEAD:
    NAME: TransFusionHead
    NUM_PROPOSALS: 60
    HIDDEN_CHANNEL: 48
    NUM_HEADS: 2
    FFN_CHANNEL: 96
    DROPOUT: 0
    SHARED_CONV_CHANNEL: null
    POST_PROCESSING: {NMS_CONFIG: null}
    LOSS_CONFIG:
      LOSS_WEIGHTS: {bbox_weight: 1.0, loc_weight: null, code_weights: [1, 1, 1, 1, 1, 1, 3, 3]}  # headings come last

OPTIMIZATION: {NUM_EPOCHS: 12}  # one-to-one matching gives few positives
