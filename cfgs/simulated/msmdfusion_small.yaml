# An MSMDFusion that trains on a CPU in minutes, on the scenes of bevfusion_small.yaml.
# Its 2D detections are the simulator's true masks, so its figures are an oracle's.
_BASE_CONFIG_: bevfusion_small.yaml

DATA_CONFIG:
  POINT_CLOUD_RANGE: [0, -20, -1.4, 36, 20, 1]  # without the road, which has most of the voxels
  VIRTUAL_POINTS:
    DETECTIONS_2D: masks_2d.json
    RENAME: {blue_car: red_car}  # one label for all masks, so that the class has to come from the images
    SEEDS: 25
    DEPTHS: 3
  DATA_PROCESSOR:
    - NAME: mask_points_and_boxes_outside_range
    - NAME: shuffle_points
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.125, 0.125, 0.1]
      MAX_POINTS_PER_VOXEL: 5
      MAX_NUMBER_OF_VOXELS: {train: 16000, test: 40000}

MODEL:
  NAME: MSMDFusion
  VFE: {NAME: MeanVFE, NUM_FILTERS: null}
  BACKBONE_3D: {NAME: VoxelResBackBone8x, NUM_FILTERS: [8, 8, 8, 16], OUT_CHANNELS: 32, TAP_BEFORE_UNITS: true}
  MAP_TO_BEV: {NAME: HeightCompression}
  IMAGE_BACKBONE:
    NAME: ResNet
    DEPTH: 18
    BASE_CHANNELS: 8
    NUM_STAGES: 3
    OUT_INDICES: [0, 1, 2]
    EMBED_DIMS: null
    DEPTHS: null
    NUM_HEADS: null
  NECK: {NAME: FPN, OUT_CHANNELS: 16}
  VTRANSFORM: {NAME: MultiDepthPainting, OUT_CHANNELS: 17, OUT_CHANNEL: null, DBOUND: null, ZBOUND: null, DOWNSAMPLE: null}
  FUSER: {NAME: GatedVoxelFuser, OUT_CHANNELS: 32, NUM_CENTRES: 256, OUT_CHANNEL: null}
  BACKBONE_2D: {LAYER_NUMS: [0, 1], UPSAMPLE_STRIDES: [2, 4]}

OPTIMIZATION: {NUM_EPOCHS: 14}
