# The demo's model, for as long as the others train.
_BASE_CONFIG_: ../../cfgs/simulated/second_small.yaml

MODEL:
  POST_PROCESSING: {EVAL_METRIC: lidar}

OPTIMIZATION: {NUM_EPOCHS: 8}
