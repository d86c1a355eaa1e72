_BASE_CONFIG_: anchor_single.yaml

MODEL:
  DENSE_HEAD:
    NAME: TransFusionHead
    NUM_PROPOSALS: 60
    HIDDEN_CHANNEL: 48
    NUM_HEADS: 2
    FFN_CHANNEL: 96
    DROPOUT: 0
    USE_DIRECTION_CLASSIFIER: null
    ANCHOR_GENERATOR_CONFIG: null
    LOSS_CONFIG: {LOSS_WEIGHTS: {bbox_weight: 1.0, code_weights: null}}

OPTIMIZATION: {NUM_EPOCHS: 16}  # one-to-one matching gives few positives, and learns slowly
