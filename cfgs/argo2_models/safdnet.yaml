# SAFDNet (Zhang et al., 2024). Over 400 m it is narrower than on Waymo, and its head adds no sites.
_BASE_CONFIG_: cbgs_voxel01_voxelnext.yaml

DATA_CONFIG:
  POINT_CLOUD_RANGE: [-200, -200, -4, 200, 200, 4]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
      - NAME: gt_sampling
        LIMIT_WHOLE_SCENE: true
        PREPARE: {filter_by_min_points: 5}
        SAMPLE_GROUPS:
          {Regular_vehicle: 1, Pedestrian: 2, Bicyclist: 2, Motorcyclist: 2, Wheeled_rider: 2, Bollard: 2,
           Construction_cone: 2, Sign: 2, Construction_barrel: 2, Stop_sign: 2, Mobile_pedestrian_crossing_sign: 1,
           Large_vehicle: 1, Bus: 1, Box_truck: 1, Truck: 1, Vehicular_trailer: 1, Truck_cab: 1, School_bus: 1,
           Articulated_bus: 1, Message_board_trailer: 2, Bicycle: 2, Motorcycle: 2, Wheeled_device: 2, Wheelchair: 2,
           Stroller: 2, Dog: 2}
      - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
      - {NAME: random_world_rotation, WORLD_ROT_ANGLE: 0.78539816}
      - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}
      - {NAME: random_world_translation, NOISE_TRANSLATE_STD: [0.5, 0.5, 0.5]}
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - {NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: [0.1, 0.1, 0.2]}

MODEL:
  NAME: CenterPoint
  VFE: {NAME: DynamicVoxelVFE, NUM_FILTERS: [64, 64]}
  BACKBONE_3D:
    NAME: SparseHEDNet
    SED_NUM_LAYERS: 1
    SED_NUM_SBB: [4, 2, 2]
    AFD_FEATURE_DIM: 64
    GROUP_CLASS_NAMES:
      - [Regular_vehicle]
      - [Large_vehicle, Bus, Box_truck, Truck, Vehicular_trailer, Truck_cab, School_bus, Articulated_bus,
         Message_board_trailer]
      - [Pedestrian, Bicyclist, Motorcyclist, Wheeled_rider, Bollard, Construction_cone, Sign, Construction_barrel,
         Stop_sign, Mobile_pedestrian_crossing_sign, Bicycle, Motorcycle, Wheeled_device, Wheelchair, Stroller, Dog]
    GREOUP_POOLING_KERNEL_SIZE: [7, 13, 3, 3]  # in cells of 0.8 m; the last is for the background
  DENSE_HEAD:
    NAME: SparseCenterHead
    HEAD_CONV_TYPE: subm
    KERNEL_SIZE_HEAD: 3
    USE_BIAS_BEFORE_NORM: false
    BN_EPS: 0.001
    BN_MOM: 0.01

OPTIMIZATION:
  NUM_EPOCHS: 12
  BATCH_SIZE_PER_GPU: 2
  PCT_START: 0.1
  DIV_FACTOR: 100
  WEIGHT_DECAY: 0.05
  LOSS_SCALE_FP16: 32

HOOK:
  DisableAugmentationHook:
    NUM_LAST_EPOCHS: 1
    DISABLE_AUG_LIST:
      [gt_sampling, random_world_flip, random_world_rotation, random_world_scaling, random_world_translation]
