# CenterPoint on four merged scans, with velocities, and on all training frames.
_BASE_CONFIG_: centerpoint.yaml

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/waymo_dataset_multiframe.yaml
  SAMPLED_INTERVAL: {train: 1}

MODEL:
  DENSE_HEAD:
    SEPARATE_HEAD_CFG: {HEAD_ORDER: [center, center_z, dim, rot, vel]}
    LOSS_CONFIG:
      LOSS_WEIGHTS: {code_weights: [1, 1, 1, 1, 1, 1, 1, 1, 0.2, 0.2]}

OPTIMIZATION: {NUM_EPOCHS: 36}
