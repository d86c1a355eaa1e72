"""The changes that make a config small enough for Triton's interpreter."""

from collections.abc import Mapping

Overrides = Mapping[str, object]  # config keys and their values, for `--set`

_SMALL: Overrides = {
    "DATA_CONFIG.DATA_PROCESSOR.2.MAX_NUMBER_OF_VOXELS": "{train: 10, test: 10}",
    "DATA_CONFIG.POINT_CLOUD_RANGE": "0,-8,-3,16,8,1",
    "MODEL.BACKBONE_2D.NUM_FILTERS": "[8, 8]",
    "MODEL.BACKBONE_2D.LAYER_NUMS": "[0, 0]",
    "MODEL.BACKBONE_2D.NUM_UPSAMPLE_FILTERS": "[8, 8]",
    "OPTIMIZATION.NUM_EPOCHS": 1,
}

REHEARSAL: Overrides = {
    **_SMALL,
    "MODEL.BACKBONE_3D": "{NAME: VoxelBackBone8x, NUM_FILTERS: [4, 4, 4, 4], OUT_CHANNELS: 4}",
    "MODEL.POST_PROCESSING.NMS_CONFIG.NMS_PRE_MAXSIZE": 40,
}

CENTERPOINT_REHEARSAL: Overrides = {
    **_SMALL,
    "MODEL.BACKBONE_3D": "{NAME: VoxelResBackBone8x, NUM_FILTERS: [4, 4, 4, 4], OUT_CHANNELS: 4}",
    "MODEL.DENSE_HEAD.POST_PROCESSING.MAX_OBJ_PER_SAMPLE": 40,
}

PV_RCNN_REHEARSAL: Overrides = {
    **REHEARSAL,
    "MODEL.PFE.NUM_KEYPOINTS": 8,
    "MODEL.PFE.FEATURES_SOURCE": "[bev, x_conv4]",
    "MODEL.ROI_HEAD.ROI_GRID_POOL.GRID_SIZE": 2,
    "MODEL.ROI_HEAD.TARGET_CONFIG.ROI_PER_IMAGE": 4,
    "MODEL.ROI_HEAD.NMS_CONFIG.TRAIN": "{NMS_THRESH: 0.8, NMS_PRE_MAXSIZE: 16, NMS_POST_MAXSIZE: 6}",
    "MODEL.ROI_HEAD.NMS_CONFIG.TEST": "{NMS_THRESH: 0.7, NMS_PRE_MAXSIZE: 16, NMS_POST_MAXSIZE: 4}",
}
