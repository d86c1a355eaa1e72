"""Chooses the MODEL block: the starter's network, or a SECOND or a PointPillars with a centre or an anchor head."""

import numpy as np

from pcdet.autoconfig.data_facts import Block, DataFacts
from pcdet.checks.anchor_fit import best_anchor_ious, fitting_anchor
from pcdet.models import Layout
from pcdet.models.targets.anchors import AnchorSettings

# The slots before the head, by the model's size and its encoder.
_BACKBONES: dict[tuple[str, str], dict[str, Block]] = {
    ("small", "voxels"): {
        "VFE": {"NAME": "MeanVFE"},
        "BACKBONE_3D": {"NAME": "VoxelBackBone8x", "NUM_FILTERS": [16, 32, 32, 48], "OUT_CHANNELS": 64},
        "MAP_TO_BEV": {"NAME": "HeightCompression"},
        "BACKBONE_2D": {
            "NAME": "BaseBEVBackbone",
            "NUM_FILTERS": [64, 96],
            "LAYER_NUMS": [2, 1],
            "NUM_UPSAMPLE_FILTERS": [24, 24],
            "LAYER_STRIDES": [1, 2],
            "UPSAMPLE_STRIDES": [2, 4],
        },
    },
    ("base", "voxels"): {
        "VFE": {"NAME": "MeanVFE"},
        "BACKBONE_3D": {"NAME": "VoxelResBackBone8x"},
        "MAP_TO_BEV": {"NAME": "HeightCompression"},
        "BACKBONE_2D": {
            "NAME": "BaseBEVBackbone",
            "NUM_FILTERS": [128, 256],
            "LAYER_NUMS": [5, 5],
            "NUM_UPSAMPLE_FILTERS": [256, 256],
            "LAYER_STRIDES": [1, 2],
            "UPSAMPLE_STRIDES": [1, 2],
        },
    },
    ("small", "pillars"): {
        "VFE": {"NAME": "PillarVFE", "NUM_FILTERS": [32]},
        "MAP_TO_BEV": {"NAME": "PointPillarScatter"},
        "BACKBONE_2D": {
            "NAME": "BaseBEVBackbone",
            "NUM_FILTERS": [32, 64, 96],
            "LAYER_NUMS": [1, 2, 2],
            "NUM_UPSAMPLE_FILTERS": [32, 32, 32],
            "LAYER_STRIDES": [2, 2, 2],
            "UPSAMPLE_STRIDES": [1, 2, 4],
        },
    },
    ("base", "pillars"): {
        "VFE": {"NAME": "PillarVFE", "NUM_FILTERS": [64]},
        "MAP_TO_BEV": {"NAME": "PointPillarScatter"},
        "BACKBONE_2D": {
            "NAME": "BaseBEVBackbone",
            "NUM_FILTERS": [64, 128, 256],
            "LAYER_NUMS": [3, 5, 5],
            "NUM_UPSAMPLE_FILTERS": [128, 128, 128],
            "LAYER_STRIDES": [2, 2, 2],
            "UPSAMPLE_STRIDES": [1, 2, 4],
        },
    },
}
_CENTER_HEAD_CHANNELS = {"small": 24, "base": 64}
_POST_PROCESSING = {"SCORE_THRESH": 0.1, "NMS_CONFIG": {"NMS_THRESH": 0.1}}


def voting_network(test_flips: list[str]) -> Block:
    """The starter model's slots, with flip testing along these axes."""
    head: Block = {"NAME": "VotingHead"}
    if test_flips:
        head["TEST_FLIPS"] = test_flips
    return {"VFE": {"NAME": "MeanVFE"}, "BACKBONE_3D": {"NAME": "SparsePyramid"}, "DENSE_HEAD": head}


def choose_network(facts: DataFacts, size: str, head: str, encoder: str, layout: Layout) -> dict[str, Block]:
    """The MODEL block, by slot. `layout` is that of the head's map, on which anchors are tried."""
    backbones = _BACKBONES[size, encoder]
    if head == "center":
        center_head = {
            "NAME": "CenterHead",
            "SHARED_CONV_CHANNEL": _CENTER_HEAD_CHANNELS[size],
            "POST_PROCESSING": _POST_PROCESSING,
        }
        return backbones | {"DENSE_HEAD": center_head}

    anchor_head = {
        "NAME": "AnchorHeadSingle",
        "USE_DIRECTION_CLASSIFIER": True,
        "ANCHOR_GENERATOR_CONFIG": [_class_anchor(facts, name, layout) for name in facts.class_counts],
    }
    return backbones | {"DENSE_HEAD": anchor_head, "POST_PROCESSING": _POST_PROCESSING}


def _class_anchor(facts: DataFacts, name: str, layout: Layout) -> Block:
    """An anchor of the class's median size.

    Its thresholds are set so that about seven labels in ten reach the upper one. So they drop for a class that is
    small beside the anchors' spacing.
    """
    boxes = facts.boxes_of(name)
    if len(boxes) == 0:
        boxes = facts.gt_boxes.boxes
    anchor: Block = {"class_name": name, **fitting_anchor(boxes), "align_center": True}

    trial = AnchorSettings(**anchor, matched_threshold=1, unmatched_threshold=0)
    ious = best_anchor_ious(boxes, trial, layout)
    matched_threshold = round(float(np.clip(np.quantile(ious, 0.3), 0.05, 0.6)), 2)
    return anchor | {
        "matched_threshold": matched_threshold,
        "unmatched_threshold": round(0.75 * matched_threshold, 2),
    }
