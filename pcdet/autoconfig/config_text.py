"""A suggested config as commented YAML. It has no base, so it means the same in every later release."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pcdet.autoconfig.data_facts import DataFacts
from pcdet.autoconfig.suggestion import Suggestion
from pcdet.checks.label_conventions import MEANINGS
from pcdet.config.yaml_format import format_value

_WIDTH = 120
_COMMENTS = {
    "CLASS_NAMES": "letter case and spacing need not match the labels'",
    "HELD_OUT": "the first and last frame of each stretch that validates",
    "DATA_SPLIT": "label more scans, then run `pcdet init` again",
    "FOV_POINTS_ONLY": "only what the camera sees is labelled",
    "COLUMNS": "values for each point of a .bin file",
    "INTENSITY_RANGE": "becomes 0 to 1",
    "ORIGIN": "subtracted from points and labels, so that the ground is at z = 0",
    "IGNORE": "names that are left as background on purpose",
    "POINT_FEATURE_ENCODING": "the scans have no intensity",
    "POINT_CLOUD_RANGE": "from ORIGIN: lowest x, y, z, then highest",
    "SAMPLE_GROUPS": "objects pasted in from other frames",
    "DISTANCE": "between centres",
    "RANGE_BANDS": "distances from ORIGIN at which the report is divided",
    "IOU_BEV": "for mAP; it can be given for each class",
    **MEANINGS,
}
_ALWAYS_BLOCKS = ("DATA_CONFIG", "SCANS", "LABELS", "MODEL", "EVALUATION", "OPTIMIZATION")


def config_text(facts: DataFacts, chosen: Suggestion, path: Path) -> str:
    root, xyz = facts.project.root, ["x", "y", "z"]
    is_below = root.is_relative_to(folder := path.parent.resolve()) and root != folder
    data = {
        "DATASET": "CustomDataset",
        "DATA_PATH": (root.relative_to(folder) if is_below and folder == Path.cwd().resolve() else root).as_posix(),
        **facts.split,
        "FOV_POINTS_ONLY": facts.camera_view_only,
        "SCANS": facts.scans,
        "LABELS": facts.labels,
        "POINT_FEATURE_ENCODING": not facts.has_intensity and {"src_feature_list": xyz, "used_feature_list": xyz},
        "POINT_CLOUD_RANGE": chosen.grid.point_range,
        "DATA_AUGMENTOR": {"AUG_CONFIG_LIST": chosen.augmentations},
        "DATA_PROCESSOR": [
            {"NAME": "mask_points_and_boxes_outside_range"},
            {"NAME": "shuffle_points"},
            chosen.processor,
        ],
    }
    schedule = {"NUM_EPOCHS": chosen.epochs, "BATCH_SIZE_PER_GPU": chosen.batch_size, "OPTIMIZER": "adam_onecycle"}
    config = {
        "CLASS_NAMES": list(facts.class_counts),
        "DATA_CONFIG": {key: value for key, value in data.items() if value},
        "MODEL": chosen.model,
        "EVALUATION": {"IOU_BEV": 0.5, **chosen.evaluation},
        "OPTIMIZATION": schedule | {"LR": 0.003, "WEIGHT_DECAY": 0.01, "GRAD_NORM_CLIP": 10},
    }
    comments = _COMMENTS | {"VOXEL_SIZE": "a grid of {} x {} x {} cells".format(*chosen.grid.cells)}
    scans = f"{len(facts.project.labelled)} scans with {facts.project.tool} labels"
    heading = f"# Written by `pcdet init` from {scans}. Lengths are in metres, and angles in radians."
    blocks = ("\n".join(_lines({key: value}, "", comments)) for key, value in config.items())
    return f"{heading}\n" + "\n\n".join(blocks) + "\n"


def _lines(block: Mapping[str, Any], indent: str, comments: Mapping[str, str]) -> Iterator[str]:
    """A value stays on its key's line if it fits there and nothing in it has a comment."""
    for key, value in block.items():
        start, comment = f"{indent}{format_value(key)}:", f"  # {comments[key]}" if key in comments else ""
        if isinstance(value, dict) and (key in _ALWAYS_BLOCKS or not _fits(value, start, comments)):
            yield start + comment
            yield from _lines(value, indent + "  ", comments if key not in comments else {})
        elif isinstance(value, list) and isinstance(value[0], dict):
            yield start + comment
            for item in value:
                first, *rest = (
                    [format_value(item)]
                    if _fits(item, indent + "  - ", comments)
                    else _lines(item, indent + "    ", comments)
                )
                yield from (f"{indent}  - {first.lstrip()}", *rest)
        else:
            yield f"{start} {format_value(value)}{comment}"


def _fits(block: Mapping[str, Any], start: str, comments: Mapping[str, str]) -> bool:
    return len(start) + len(format_value(block)) < _WIDTH and not block.keys() & comments.keys()
