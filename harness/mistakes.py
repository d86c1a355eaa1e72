"""Mistakes to plant in a folder of `points/*.npy` and `labels/*.txt`, whose config has an anchor head.

Each is a function of the folder and the loaded config. It changes the files, or returns pairs for `--set`.
"""

import shutil
from pathlib import Path

import numpy as np

from pcdet.config import load_config
from pcdet.io.labels.text import format_text_labels, read_text_labels


def _edit_boxes(root, every=1):
    """Gives the boxes of each label file, and saves them once the caller has changed them in place."""
    for path in sorted(root.glob("labels/*.txt"))[::every]:
        labels = read_text_labels(path)
        yield labels.boxes
        path.write_text(format_text_labels(labels))


def _lift_some_boxes_off_their_points(root, config):
    for boxes in _edit_boxes(root, every=4):
        boxes[:, 2] += 2.2 * boxes[:, 5]


def _write_headings_in_degrees(root, config):
    for boxes in _edit_boxes(root):
        boxes[:, 6] = np.degrees(boxes[:, 6])


def _write_headings_clockwise(root, config):
    for boxes in _edit_boxes(root):
        boxes[:, 6] = -boxes[:, 6]


def _swap_length_and_width(root, config):
    for boxes in _edit_boxes(root):
        boxes[:, [3, 4]] = boxes[:, [4, 3]]


def _write_z_of_the_bottom(root, config):
    for boxes in _edit_boxes(root):
        boxes[:, 2] -= boxes[:, 5] / 2


def _misspell_some_names(root, config):
    for path in sorted(root.glob("labels/*.txt"))[::3]:
        labels = read_text_labels(path)
        misspelt = labels._replace(names=np.char.add("x", labels.names))
        path.write_text(format_text_labels(misspelt))


def _scale_intensity(root, config):
    for path in sorted(root.glob("points/*.npy")):
        points = np.load(path) * [1, 1, 1, 256]
        path.unlink()  # it may be a link to the clean scan
        np.save(path, points)


def _copy_a_frame_across_splits(root, config):
    scans = sorted(root.glob("points/*.npy"))
    for folder, suffix in (("points", ".npy"), ("labels", ".txt")):
        first = root / folder / (scans[0].stem + suffix)
        last = root / folder / (scans[-1].stem + suffix)
        last.unlink()
        shutil.copy(first, last)


def _shift_the_range_by_half(root, config):
    point_range = np.array(config.DATA_CONFIG.POINT_CLOUD_RANGE, float)
    point_range[[0, 3]] += (point_range[3] - point_range[0]) / 2
    return ["DATA_CONFIG.POINT_CLOUD_RANGE", str(point_range.tolist())]


def _raise_the_range(root, config):
    """Until it begins at the height of most boxes' centres."""
    point_range = np.array(config.DATA_CONFIG.POINT_CLOUD_RANGE, float)
    point_range[[2, 5]] += 0.6 - point_range[2]
    return ["DATA_CONFIG.POINT_CLOUD_RANGE", str(point_range.tolist())]


def _use_a_pedestrians_anchor(root, config):
    return ["MODEL.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG.0.anchor_sizes", "[[0.8, 0.6, 1.7]]"]


def _lower_the_voxel_cap(root, config):
    return ["DATA_CONFIG.DATA_PROCESSOR.2.MAX_NUMBER_OF_VOXELS.train", "1500"]


# By the kind of finding that must name it.
MISTAKES = {
    "boxes_without_points": _lift_some_boxes_off_their_points,
    "degrees": _write_headings_in_degrees,
    "clockwise": _write_headings_clockwise,
    "swap_length_width": _swap_length_and_width,
    "z_at_bottom": _write_z_of_the_bottom,
    "labels_outside_range": _shift_the_range_by_half,
    "points_outside_range": _raise_the_range,
    "unknown_names": _misspell_some_names,
    "anchors": _use_a_pedestrians_anchor,
    "voxel_cap": _lower_the_voxel_cap,
    "frames_in_both_splits": _copy_a_frame_across_splits,
    "intensity": _scale_intensity,
}


def plant(kind: str, clean: Path, config_file: Path, root: Path) -> list[str]:
    """Copies `clean` to `root`, makes the mistake there, and returns the arguments of `pcdet check`."""
    shutil.copytree(clean, root)
    overrides = MISTAKES[kind](root, load_config(config_file)) or []
    return ["--cfg", str(config_file), "--set", "DATA_CONFIG.DATA_PATH", str(root), *overrides]
