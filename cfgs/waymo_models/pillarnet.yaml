# PillarNet (Shi, Li and Ma, 2022): a sparse ResNet-18 on 10 cm pillars, under a centre head.
_BASE_CONFIG_: centerpoint.yaml

MODEL:
  NAME: PillarNet
  VFE: {NAME: DynamicPillarVFESimple2D, NUM_FILTERS: [32]}
  BACKBONE_3D: {NAME: PillarRes18BackBone8x}
  MAP_TO_BEV: null
  BACKBONE_2D:
    NAME: BaseBEVBackboneV1
    NUM_FILTERS: [256, 256]
    NUM_UPSAMPLE_FILTERS: [128, 128]
