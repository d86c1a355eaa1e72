"""Gives the weights that MSMDFusion's authors released the names and the box convention of pcdet."""

import re
from collections.abc import Mapping

from torch import Tensor

_MARK = "multimodal_middle_encoder."
_NEVER_RUN = re.compile(r".*\.grouped_sp_conv_blocks_(2D|mix)\.|img_neck\.fpn_convs\.3\.")
_LIDAR_LAYER = re.compile(r"pts_middle_encoder\.encoder_layers\.encoder_layer(\d)\.(\d)\.")
_BEV_LAYER = re.compile(r"pts_backbone\.blocks\.(\d+)\.(\d+)\.")
_RENAMES = {
    r"pts_middle_encoder\.": "backbone_3d.",
    r"img_backbone\.": "image_backbone.",
    r"img_neck\.": "neck.",
    r"(conv1x1_blocks|score_net)\.": r"vtransform.\1.",
    r"multimodal_middle_encoder\.grouped_sp_conv_blocks_3D\.stage_(\d)\.": r"fuser.scale_\1.lidar_conv.",
    r"multimodal_middle_encoder\.aggregation_blocks\.stage_(\d)\.": r"fuser.scale_\1.aggregation.",
    r"multimodal_middle_encoder\.downscale_blocks\.stage_(\d)\.": r"fuser.scale_\1.downscale.",
    r"bev_fusion\.": "fuser.bev_fusion.",
    r"pts_neck\.": "backbone_2d.",
    r"pts_bbox_head\.decoder\.0\.": "dense_head.decoder.",
    r"pts_bbox_head\.prediction_heads\.0\.(\w+)\.0\.conv\.": r"dense_head.prediction_head.\1.0.0.",
    r"pts_bbox_head\.prediction_heads\.0\.(\w+)\.0\.bn\.": r"dense_head.prediction_head.\1.0.1.",
    r"pts_bbox_head\.prediction_heads\.0\.": "dense_head.prediction_head.",
    r"pts_bbox_head\.": "dense_head.",
}
_GATE = re.compile(r"multimodal_middle_encoder\.(gate|cross_gate)_control\.(\d)\.")


def is_released_msmdfusion(weights: object) -> bool:
    """Whether this is the `state_dict` of the authors' model."""
    return isinstance(weights, Mapping) and any(str(key).startswith(_MARK) for key in weights)


def convert_msmdfusion(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors, drop those of layers that never run, and turn the head to pcdet's boxes."""
    converted = {our_name(key): value for key, value in weights.items() if not _NEVER_RUN.match(key)}
    # Theirs gives the width before the length, and the sine and the cosine of -heading - pi / 2.
    for key, value in converted.items():
        if key.startswith("dense_head.prediction_head.dim.1."):
            converted[key] = value[[1, 0, 2]]
        elif key.startswith("dense_head.prediction_head.rot.1."):
            converted[key] = -value[[1, 0]]
    return converted


def our_name(key: str) -> str:
    """What pcdet calls one of their tensors."""
    if match := _LIDAR_LAYER.match(key):
        return _lidar_layer(*map(int, match.groups())) + key[match.end() :]
    if match := _BEV_LAYER.match(key):  # OpenPCDet's blocks begin with a padding layer
        return f"backbone_2d.blocks.{match[1]}.{int(match[2]) + 1}.{key[match.end() :]}"
    if match := _GATE.match(key):
        return f"fuser.scale_{int(match[2]) + 1}.{match[1]}.{key[match.end() :]}"
    for pattern, replacement in _RENAMES.items():
        if match := re.match(pattern, key):
            return match.expand(replacement) + key[match.end() :]
    return key


def _lidar_layer(stage: int, position: int) -> str:
    """Their stages end with the strided layer, and ours begin with it."""
    if position == 2:
        return f"backbone_3d.conv{stage + 1}.0."
    if stage == 1:
        return f"backbone_3d.conv1.{position}."
    return f"backbone_3d.conv{stage}.{position + 1}."
