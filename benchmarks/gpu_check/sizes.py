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


def _few_points(*more_steps: str) -> Overrides:
    steps = ["{NAME: mask_points_and_boxes_outside_range}", "{NAME: sample_points, NUM_POINTS: {train: 12, test: 12}}"]
    return {
        "DATA_CONFIG.POINT_CLOUD_RANGE": "0,-8,-3,16,8,1",
        "DATA_CONFIG.DATA_PROCESSOR": f"[{', '.join([*steps, *more_steps])}]",
    }


def _grid(voxel_size: list[float]) -> str:
    return f"{{NAME: transform_points_to_voxels_placeholder, VOXEL_SIZE: {voxel_size}}}"


_FEW_CENTRES: Overrides = {"MODEL.DENSE_HEAD.POST_PROCESSING.MAX_OBJ_PER_SAMPLE": 6}
_FEW_ROIS: Overrides = {
    key: value for key, value in PV_RCNN_REHEARSAL.items() if "ROI_HEAD" in key and "GRID" not in key
}
_NARROW_VOXELS: Overrides = {
    **_SMALL,
    **_FEW_ROIS,
    "MODEL.BACKBONE_3D.NUM_FILTERS": "[4, 4, 16, 4]",
    "MODEL.BACKBONE_3D.OUT_CHANNELS": 4,
}

# For the small models of `benchmarks/heads`.
SMALL_REHEARSALS: Mapping[str, Overrides] = {
    "dsvt": {**_few_points(_grid([0.5, 0.5, 4])), **_FEW_CENTRES},
    "safdnet": {**_few_points(_grid([0.5, 0.5, 0.16])), **_FEW_CENTRES},
    "pv_rcnn_plusplus": {**_NARROW_VOXELS, **_FEW_CENTRES, "MODEL.PFE.NUM_KEYPOINTS": 8},
    "part_a2": _NARROW_VOXELS,
    "pointrcnn": {**_few_points(), **_FEW_ROIS, "MODEL.BACKBONE_3D.SA_CONFIG.NPOINTS": "[8, 4, 3]"},
}
