"""Reads a config's MODEL block: which component fills each slot, and how detections are selected."""

from collections.abc import Mapping
from typing import Any

from pcdet.config.registry import UNKNOWN_NAME_FIX
from pcdet.config.settings import Settings, parse_settings
from pcdet.errors import ConfigError, nearest
from pcdet.models.postprocess.settings import PostProcessingSettings
from pcdet.models.slots import CAMERA_SLOTS, REGISTRIES, SLOTS, slot_names

Block = dict[str, Any]


class ModelSettings(Settings):
    """The MODEL block. Each slot is a block with the NAME of a component, and that component's keys."""

    name: str = "Detector"
    """A label for the log. The slots alone decide what is built."""
    pretrained: str | None = None
    """The weights that a new run starts from: `starter` for [the starter model's](../starter.md), or a checkpoint's
    path. Whatever fits in name and shape is loaded. `--pretrained_model` takes its place."""
    vfe: Block | None = None
    """The voxel feature encoder, which turns the points of each voxel or pillar into one row of features."""
    backbone_3d: Block | None = None
    """The backbone that works on sparse voxels, pillars or points."""
    map_to_bev: Block | None = None
    """The step from sparse features to a dense bird's-eye map."""
    pfe: Block | None = None
    """The point feature encoder, which gathers features at keypoints."""
    image_backbone: Block | None = None
    """The backbone that works on the camera images."""
    neck: Block | None = None
    """The feature pyramid, which merges that backbone's levels."""
    vtransform: Block | None = None
    """The view transform, which lifts the images' features into the scan's frame."""
    fuser: Block | None = None
    """The step that joins those with the LiDAR's features, into one bird's-eye map."""
    backbone_2d: Block | None = None
    """The backbone that works on the bird's-eye map."""
    dense_head: Block | None = None
    """The head that predicts boxes all over the map. A model without one needs another head that proposes boxes."""
    point_head: Block | None = None
    """A head that predicts something for each point or keypoint."""
    roi_head: Block | None = None
    """The second stage, which refines and scores the first stage's best boxes."""
    post_processing: PostProcessingSettings = PostProcessingSettings()
    """How detections are selected from the last head's boxes, and how they are scored."""


def read_model_block(model_cfg: Mapping[str, Any]) -> tuple[ModelSettings, dict[str, Mapping[str, Any]]]:
    """Check a MODEL block, apart from the keys of each component.

    Returns:
        The settings, and the block of each slot that is filled, in the order in which they are built.
    """
    blocks = {name: model_cfg[name] for name in slot_names() if model_cfg.get(name) is not None}
    _check_component_names(blocks)
    added_slots = [name for name in SLOTS if name.lower() not in ModelSettings.model_fields]
    other_keys = {key: value for key, value in model_cfg.items() if key not in added_slots}
    return parse_settings(ModelSettings, other_keys, "MODEL"), blocks


def without_foreign_camera_blocks(model_cfg: Mapping[str, Any]) -> dict[str, Any]:
    """For a detector with a forward of its own, which may build a block such as NECK by itself."""
    kept = dict(model_cfg)
    for slot in CAMERA_SLOTS:
        block = kept.get(slot)
        if not isinstance(block, Mapping) or block.get("NAME") not in REGISTRIES[slot]:
            kept.pop(slot, None)
    return kept


def refuse_unknown_slots(model_cfg: Mapping[str, Any]) -> None:
    """Refuse a component under a key that is no slot: leaving it out would build another model than was meant."""
    problems = _unknown_slots(model_cfg)
    if problems:
        fix = (
            f"use one of {', '.join(slot_names())}; remove the block, or set it to null; "
            "or add the slot with `register_slot`, in a file given with --plugin"
        )
        raise ConfigError("\n  ".join([*problems, *_unknown_components(model_cfg)]), fix=fix)


def missing_parts(model_cfg: Mapping[str, Any]) -> list[str]:
    """Say which slots and components a MODEL block names that do not exist, one to a line."""
    return [*_unknown_slots(model_cfg), *_unknown_components(model_cfg)]


def _unknown_slots(model_cfg: Mapping[str, Any]) -> list[str]:
    problems = []
    unknown_keys = [key for key in model_cfg if key not in SLOTS and key != "POST_PROCESSING"]
    for key in unknown_keys:
        block = model_cfg[key]
        if not isinstance(block, Mapping) or block.get("NAME") is None:
            continue
        problem = f"MODEL.{key} names the component {block['NAME']}, but there is no slot {key}"
        similar = nearest(str(key), SLOTS)
        if similar:
            problem += f" (did you mean {similar}?)"
        problems.append(problem)
    return problems


def _unknown_components(model_cfg: Mapping[str, Any]) -> list[str]:
    problems = []
    for slot in slot_names():
        block = model_cfg.get(slot)
        if isinstance(block, Mapping) and block.get("NAME") not in REGISTRIES[slot]:
            problems.append(REGISTRIES[slot].describe_unknown(block.get("NAME"), f"MODEL.{slot}.NAME"))
    return problems


def _check_component_names(blocks: Mapping[str, Any]) -> None:
    """Name every missing component at once."""
    for slot, block in blocks.items():
        if not isinstance(block, Mapping):
            problem = f"MODEL.{slot} should be a block of `KEY: value` lines, but is {block!r:.60}"
            raise ConfigError(problem, fix=f"name the component with MODEL.{slot}.NAME")
    problems = _unknown_components(blocks)
    if problems:
        raise ConfigError("\n  ".join(problems), fix=UNKNOWN_NAME_FIX)
