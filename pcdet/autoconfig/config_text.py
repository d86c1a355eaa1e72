"""A suggested config as commented YAML. It has no base, so it means the same in every later release."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pcdet.autoconfig.data_facts import Block, DataFacts, without_empty_values
from pcdet.autoconfig.suggestion import Suggestion
from pcdet.checks.label_conventions import MEANINGS
from pcdet.config.yaml_format import format_value

_LINE_WIDTH = 120
# What is written beside a key, at whatever depth it stands.
_COMMENTS = {
    "CLASS_NAMES": "letter case and spacing need not match the labels'",
    "HELD_OUT": "the first and last frame of each stretch that validates",
    "DATA_SPLIT": "label more scans, then run `pcdet init` again",
    "FOV_POINTS_ONLY": "only what the camera sees is labelled",
    "COLUMNS": "values for each point of a .bin file",
    "FIELDS": "the scans' columns, by name or counted from 1",
    "INTENSITY_RANGE": "becomes 0 to 1",
    "ORIGIN": "subtracted from points and labels, so that the ground is at z = 0",
    "SCALE": "metres in a unit of the files",
    "ROTATION": "the sensor's roll, pitch and yaw, which level the ground",
    "FORMAT": "how the label files are read",
    "FACING_Y": "objects face along their boxes' y axes",
    "IGNORE": "names that are left as background on purpose",
    "POINT_FEATURE_ENCODING": "the scans have no intensity",
    "POINT_CLOUD_RANGE": "from ORIGIN: lowest x, y, z, then highest",
    "SAMPLE_GROUPS": "objects sampled from other frames",
    "PRETRAINED": "weights from simulated streets; with null they start at random",
    "TEST_FLIPS": "better boxes; without it, predicting takes half the time",
    "DISTANCE": "between centres",
    "RANGE_BANDS": "distances from ORIGIN at which the report is divided",
    "IOU_BEV": "for mAP; it can be given for each class",
    **MEANINGS,
}
# These get a line for each of their keys, even where all would fit on one.
_ALWAYS_BLOCKS = ("DATA_CONFIG", "SCANS", "LABELS", "MODEL", "EVALUATION", "OPTIMIZATION")


def config_text(facts: DataFacts, suggestion: Suggestion, path: Path) -> str:
    """The whole config. `path` is where it will be saved, which decides how DATA_PATH is written."""
    config = {
        "CLASS_NAMES": list(facts.class_counts),
        "DATA_CONFIG": _data_config(facts, suggestion, path),
        "MODEL": suggestion.model,
        "EVALUATION": suggestion.evaluation,
        "OPTIMIZATION": suggestion.optimization,
    }
    cells = " x ".join(str(count) for count in suggestion.grid.cells)
    comments = _COMMENTS | {"VOXEL_SIZE": f"a grid of {cells} cells"}
    if facts.true_flips is not None:
        comments["AUG_CONFIG_LIST"] = "the boxes follow the axes, so nothing here may turn them"
    sections = ["\n".join(_block_lines({key: value}, "", comments)) for key, value in config.items()]

    scans = f"{len(facts.project.labelled)} scans with {facts.project.formats[0]} labels"
    heading = f"# Written by `pcdet init` from {scans}. Lengths are in metres, and angles in radians."
    return f"{heading}\n" + "\n\n".join(sections) + "\n"


def _data_config(facts: DataFacts, suggestion: Suggestion, config_file: Path) -> Block:
    feature_encoding = {}
    if not facts.has_intensity:
        feature_encoding = {"src_feature_list": ["x", "y", "z"], "used_feature_list": ["x", "y", "z"]}
    block = {
        "DATASET": "CustomDataset",
        "DATA_PATH": _data_path(facts.project.root, config_file),
        **facts.split_keys,
        "FOV_POINTS_ONLY": facts.camera_view_only,
        "SCANS": facts.scan_keys,
        "LABELS": facts.label_keys,
        "POINT_FEATURE_ENCODING": feature_encoding,
        "POINT_CLOUD_RANGE": suggestion.grid.point_range,
        "DATA_AUGMENTOR": {"AUG_CONFIG_LIST": suggestion.augmentations},
        "DATA_PROCESSOR": [
            {"NAME": "mask_points_and_boxes_outside_range"},
            {"NAME": "shuffle_points"},
            suggestion.voxel_step,
        ],
    }
    return without_empty_values(block)


def _data_path(root: Path, config_file: Path) -> str:
    """Relative if the config goes in the working directory and the data is below that, so both can move together."""
    folder = config_file.parent.resolve()
    data_is_below = root.is_relative_to(folder) and root != folder
    if data_is_below and folder == Path.cwd().resolve():
        return root.relative_to(folder).as_posix()
    return root.as_posix()


def _block_lines(block: Block, indent: str, comments: Mapping[str, str]) -> Iterator[str]:
    """A block as YAML. A value stays on its key's line if it fits there and nothing in it has a comment."""
    for key, value in block.items():
        start = f"{indent}{format_value(key)}:"
        comment = ""
        inner_comments = comments
        if key in comments:
            comment = f"  # {comments[key]}"
            inner_comments = {}  # its keys may be class names, and one of those may be spelt like a config's key

        if isinstance(value, dict) and (key in _ALWAYS_BLOCKS or not _fits_on_a_line(value, start, comments)):
            yield start + comment
            yield from _block_lines(value, indent + "  ", inner_comments)
        elif isinstance(value, list) and isinstance(value[0], dict):
            yield start + comment
            for item in value:
                yield from _list_item_lines(item, indent + "  ", comments)
        else:
            yield f"{start} {format_value(value)}{comment}"


def _list_item_lines(item: Block, indent: str, comments: Mapping[str, str]) -> Iterator[str]:
    """One block of a list, after its dash."""
    start = f"{indent}- "
    if _fits_on_a_line(item, start, comments):
        yield start + format_value(item)
        return
    first, *others = _block_lines(item, indent + "  ", comments)
    yield start + first.lstrip()
    yield from others


def _fits_on_a_line(block: Block, start: str, comments: Mapping[str, str]) -> bool:
    has_comment = any(key in comments for key in block)
    return len(start) + len(format_value(block)) < _LINE_WIDTH and not has_comment
