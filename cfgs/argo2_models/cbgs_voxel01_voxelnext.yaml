# VoxelNeXt (Chen et al., 2023). It has no dense map, which over 400 m would have a quarter of a million cells.
CLASS_NAMES:
  [Regular_vehicle, Pedestrian, Bicyclist, Motorcyclist, Wheeled_rider,
   Bollard, Construction_cone, Sign, Construction_barrel, Stop_sign, Mobile_pedestrian_crossing_sign,
   Large_vehicle, Bus, Box_truck, Truck, Vehicular_trailer, Truck_cab, School_bus, Articulated_bus, Message_board_trailer,
   Bicycle, Motorcycle, Wheeled_device, Wheelchair, Stroller, Dog]

DATA_CONFIG:
  _BASE_CONFIG_: ../dataset_configs/argo2_dataset.yaml

MODEL:
  NAME: VoxelNeXt
  VFE: {NAME: MeanVFE}
  BACKBONE_3D: {NAME: VoxelResBackBone8xVoxelNeXt}
  DENSE_HEAD:
    NAME: VoxelNeXtHead
    CLASS_NAMES_EACH_HEAD:
      - [Regular_vehicle]
      - [Pedestrian, Bicyclist, Motorcyclist, Wheeled_rider]
      - [Bollard, Construction_cone, Sign, Construction_barrel, Stop_sign, Mobile_pedestrian_crossing_sign]
      - [Large_vehicle, Bus, Box_truck, Truck, Vehicular_trailer, Truck_cab, School_bus, Articulated_bus,
         Message_board_trailer]
      - [Bicycle, Motorcycle, Wheeled_device, Wheelchair, Stroller]
      - [Dog]
    KERNEL_SIZE_HEAD: 1
    USE_BIAS_BEFORE_NORM: true
    LOSS_CONFIG:
      LOSS_WEIGHTS: {loc_weight: 0.25, code_weights: [1, 1, 1, 1, 1, 1, 0.2, 0.2]}
    POST_PROCESSING:
      SCORE_THRESH: 0.1
      POST_CENTER_LIMIT_RANGE: [-200, -200, -20, 200, 200, 20]
      NMS_CONFIG: {NMS_THRESH: 0.2, NMS_PRE_MAXSIZE: 1000, NMS_POST_MAXSIZE: 83}

OPTIMIZATION:
  NUM_EPOCHS: 6
  BATCH_SIZE_PER_GPU: 4
  OPTIMIZER: adam_onecycle
  LR: 0.003
  WEIGHT_DECAY: 0.01
  GRAD_NORM_CLIP: 10
