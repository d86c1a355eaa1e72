"""Any config on a small patch of ground, with frames made up to fit it."""

import numpy as np

from harness.runs import ROOT
from pcdet.config import load_config
from pcdet.datasets import Pipeline, Scene, collate
from pcdet.datasets.kitti.virtual_points import REAL, VIRTUAL
from pcdet.models import Detector
from pcdet.models.dense_heads.voting_head import VotingHead
from pcdet.structures import Camera, Detection2D

SHIPPED = sorted(path for path in ROOT.glob("cfgs/*/*.yaml") if path.parent.name != "dataset_configs")
CELLS = 64
CAMERA = np.array([[600, -300, 0, 3000], [200, 0, -300, 1000], [1, 0, 0, 5]], float)  # 5 m behind, facing +x


def name_of(path):
    return f"{path.parent.name.removesuffix('_models')}/{path.stem}"


def _one_of_each_kind(paths):
    """The same components on another data set take the same ways through the code."""
    kinds = {}
    for path in paths:
        model = load_config(path).MODEL
        head = model.get("DENSE_HEAD") or {}
        names = [block.get("NAME") for block in model.values() if isinstance(block, dict)]
        options = [bool(head.get(key)) for key in ("DOUBLE_FLIP", "CLASS_NAMES_EACH_HEAD", "SEPARATE_REG_CONFIG")]
        options.append(len(head.get("SEPARATE_HEAD_CFG", {}).get("HEAD_DICT", ())))
        options.append(len((model.get("BACKBONE_3D") or {}).get("d_model", ())))  # DSVT's stages
        if model.get("FUSER"):  # the rest of a fusion model is that of some other kind
            names, options = [model.FUSER.NAME], []
        kinds.setdefault((*filter(None, names), *options), path)
    return list(kinds.values())


KINDS = _one_of_each_kind(SHIPPED)


def _limit_nms(block, limit):
    for key, value in block.items():
        if key == "NMS_CONFIG" and value and "TEST" not in value:
            value["NMS_PRE_MAXSIZE"] = limit
        elif isinstance(value, dict):
            _limit_nms(value, limit)


def _shrink_second_stage(model):
    head = model.ROI_HEAD
    head["TARGET_CONFIG"] = {**head.get("TARGET_CONFIG", {}), "ROI_PER_IMAGE": 4}
    for nms in head.get("NMS_CONFIG", {}).values():
        nms.update(NMS_PRE_MAXSIZE=16, NMS_POST_MAXSIZE=6)
    if (model.get("DENSE_HEAD") or {}).get("NAME") == "CenterHead":
        model.DENSE_HEAD.POST_PROCESSING["MAX_OBJ_PER_SAMPLE"] = 6
    if model.get("PFE"):
        model.PFE.NUM_KEYPOINTS = 16
    if head.NAME == "PartA2FCHead":
        head["ROI_AWARE_POOL"] = {"POOL_SIZE": 3}
    if head.NAME == "PointRCNNHead":
        head["ROI_POINT_POOL"] = {"NUM_SAMPLED_POINTS": 12}
        head.SA_CONFIG.NPOINTS = [6, 3, -1]
        model.BACKBONE_3D.SA_CONFIG.NPOINTS = [24, 12, 6, 3]
    if model.BACKBONE_3D.NAME == "VirConvL8x":
        model.BACKBONE_3D.LAYER_DISCARD_RATE = 0  # a split batch would draw other rows


def _shrink_cameras(config):
    config.DATA_CONFIG.CAMERA_CONFIG["IMAGE"] = {"FINAL_DIM": [40, 72]}
    backbone = config.MODEL.IMAGE_BACKBONE
    if backbone.NAME == "SwinTransformer":
        backbone.update(EMBED_DIMS=6, NUM_HEADS=[1, 2, 2, 3][: len(backbone.get("DEPTHS", range(4)))], WINDOW_SIZE=3)
        backbone.DROP_PATH_RATE = 0  # a split batch would draw other images
        config.MODEL.VTRANSFORM.update(OUT_CHANNEL=6, DBOUND=[3, 8, 1])
    else:
        backbone.BASE_CHANNELS = 4
        config.MODEL.VTRANSFORM.OUT_CHANNELS = 5
        config.MODEL.FUSER.update(OUT_CHANNELS=16, NUM_CENTRES=12, SLOTS=[4, 4, 4, 4])
        config.DATA_CONFIG.VIRTUAL_POINTS.update(SEEDS=10, DEPTHS=2)
    config.MODEL.NECK.OUT_CHANNELS = 8


def made_up_cameras(rng, class_names, lacking=None):
    """Two that face the origin from 5 m away. `lacking` is "detections", "an image" or "cameras"."""
    cameras = []
    for sign in (1, -1):
        matrix = np.array([[48 * sign, -80 * sign, 0, 240], [16 * sign, 0, -80, 80], [sign, 0, 0, 5]], float)
        detections = [
            Detection2D(class_names[0], 0.9, (20, 10, 55, 50)),
            Detection2D(class_names[-1], 0.4, (50, 0, 80, 54)),
        ]
        image = rng.integers(256, size=(54, 96, 3), dtype=np.uint8)
        cameras.append(Camera(matrix, image, f"facing {sign}", [] if lacking == "detections" else detections))
    if lacking == "an image":
        cameras[0] = cameras[0].replace(image=None)
    return () if lacking == "cameras" else tuple(cameras)


def shrunk(path, nms_candidates=None, in_range_only=False):
    """The model, and a function from (points, boxes) of each frame, and what its cameras lack, to a batch."""
    config = load_config(path, [("DATA_CONFIG.DATA_AUGMENTOR.DISABLE_AUG_LIST", "[gt_sampling]")])
    steps, bounds = config.DATA_CONFIG.DATA_PROCESSOR, config.DATA_CONFIG.POINT_CLOUD_RANGE
    half = CELLS * next((step.VOXEL_SIZE[0] for step in steps if "VOXEL_SIZE" in step), 0.1) / 2
    bounds[:2], bounds[3:5] = (-half, -half), (half, half)
    for key in {"XBOUND", "YBOUND"} & set(config.MODEL.get("VTRANSFORM") or ()):
        config.MODEL.VTRANSFORM[key][:2] = -half, half
    if not in_range_only:
        if config.MODEL.get("FUSER"):
            _shrink_cameras(config)
        for step in steps:
            if step.NAME == "sample_points":
                step.NUM_POINTS = {"train": 120, "test": 120}
        if (config.MODEL.get("DENSE_HEAD") or {}).get("NAME") == "TransFusionHead":
            config.MODEL.DENSE_HEAD.DROPOUT = 0  # a split batch would draw other masks
        if config.MODEL.get("ROI_HEAD"):
            _shrink_second_stage(config.MODEL)
    if nms_candidates:
        _limit_nms(config.MODEL, nms_candidates)
    pipeline, rng = Pipeline(config.DATA_CONFIG, config.CLASS_NAMES, training=True), np.random.default_rng(0)
    columns = pipeline.settings.columns
    is_tagged = columns == 8
    has_velocities = any(getattr(pipeline.settings, key, False) for key in ("pred_velocity", "train_with_speed"))

    def scene(points, boxes, lacking=None):
        cloud = rng.uniform([-half / 2, -half / 2, -2, 0], [half / 2, half / 2, 0, 1], (points, 4)).astype(np.float32)
        labels = rng.uniform([-half / 2, -half / 2, -1, 1, 1, 1, -3], [half / 2, half / 2, 0, 4, 2, 2, 3], (boxes, 7))
        if not is_tagged:
            cloud = np.column_stack([cloud, *[cloud[:, 3] / 2] * (columns - 4)])[:, :columns]
        if pipeline.layout.lifted_channels:
            cloud[::2, 4:] = 0  # only the key scan, whose time lag is 0, is lifted
        if has_velocities:
            labels = np.column_stack([labels, rng.normal(size=(boxes, 2))])
            labels[9:, 7:] = np.nan  # an unknown velocity
        if is_tagged:
            cloud = np.column_stack([cloud, cloud[:, :3], np.resize([REAL, VIRTUAL], points)]).astype(np.float32)
        names = np.resize(config.CLASS_NAMES, boxes)
        stored = Scene(f"{points} points", cloud, labels.astype(np.float32), names, None, CAMERA)
        if pipeline.layout.images:
            stored = stored.replace(cameras=made_up_cameras(rng, config.CLASS_NAMES, lacking))
        return pipeline(stored, rng, on_missing_image=lambda error: None)

    model = Detector(config.MODEL, pipeline.layout)
    if isinstance(model.dense_head, VotingHead):  # untrained, no site would vote, and the refiner would have no work
        model.dense_head.vote.bias.data[-2] = 0
    return model, lambda *frames: collate([scene(*own) for own in frames], config.CLASS_NAMES)
