_BASE_CONFIG_: ../../cfgs/simulated/centerpoint_small.yaml

MODEL:
  POST_PROCESSING: {EVAL_METRIC: lidar}

OPTIMIZATION: {NUM_EPOCHS: 8}
