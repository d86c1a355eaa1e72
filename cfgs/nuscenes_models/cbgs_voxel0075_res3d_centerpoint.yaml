# CenterPoint on 7.5 cm voxels.
_BASE_CONFIG_: cbgs_voxel01_res3d_centerpoint.yaml

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/nuscenes_fine_dataset.yaml

OPTIMIZATION: {NUM_EPOCHS: 20, LR: 0.001}
