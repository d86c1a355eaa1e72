"""Mistakes to plant in a folder of `points/*.npy` and `labels/*.txt`, whose config has an anchor head."""

import shutil
from pathlib import Path

import numpy as np

from pcdet.config import load_config
from pcdet.io.labels.text import format_text_labels, read_text_labels


def _relabel(root, change, every=1):
    for path in sorted(root.glob("labels/*.txt"))[::every]:
        labels = read_text_labels(path)
        path.write_text(format_text_labels(change(labels) or labels))
    return []


def _columns(root, column, change, every=1):
    def edit(labels):
        labels.boxes[:, column] = change(labels.boxes)

    return _relabel(root, edit, every)


def _rescan(root, change):
    for path in sorted(root.glob("points/*.npy")):
        points = change(np.load(path))
        path.unlink()  # it may be a link to the clean scan
        np.save(path, points)
    return []


def _copy_across_splits(root, config):
    scans = sorted(root.glob("points/*.npy"))
    for kind, suffix in (("points", ".npy"), ("labels", ".txt")):
        (root / kind / (scans[-1].stem + suffix)).unlink()
        shutil.copy(root / kind / (scans[0].stem + suffix), root / kind / (scans[-1].stem + suffix))
    return []


def _halve_range(root, config):
    bounds = np.array(config.DATA_CONFIG.POINT_CLOUD_RANGE, float)
    bounds[[0, 3]] += (bounds[3] - bounds[0]) / 2
    return ["DATA_CONFIG.POINT_CLOUD_RANGE", str(bounds.tolist())]


def _raise_range(root, config):
    """Until it begins at the height of most boxes' centres."""
    bounds = np.array(config.DATA_CONFIG.POINT_CLOUD_RANGE, float)
    bounds[[2, 5]] += 0.6 - bounds[2]
    return ["DATA_CONFIG.POINT_CLOUD_RANGE", str(bounds.tolist())]


# By the kind of finding that must name it. Each returns pairs for --set.
MISTAKES = {
    "boxes_without_points": lambda root, _: _columns(root, 2, lambda boxes: boxes[:, 2] + 2.2 * boxes[:, 5], every=4),
    "degrees": lambda root, _: _columns(root, 6, lambda boxes: np.degrees(boxes[:, 6])),
    "clockwise": lambda root, _: _columns(root, 6, lambda boxes: -boxes[:, 6]),
    "swap_length_width": lambda root, _: _columns(root, [3, 4], lambda boxes: boxes[:, [4, 3]]),
    "z_at_bottom": lambda root, _: _columns(root, 2, lambda boxes: boxes[:, 2] - boxes[:, 5] / 2),
    "labels_outside_range": _halve_range,
    "points_outside_range": _raise_range,
    "unknown_names": lambda root, _: _relabel(root, lambda own: own._replace(names=np.char.add("x", own.names)), 3),
    "anchors": lambda *_: ["MODEL.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG.0.anchor_sizes", "[[0.8, 0.6, 1.7]]"],
    "voxel_cap": lambda *_: ["DATA_CONFIG.DATA_PROCESSOR.2.MAX_NUMBER_OF_VOXELS.train", "1500"],
    "frames_in_both_splits": _copy_across_splits,
    "intensity": lambda root, _: _rescan(root, lambda points: points * [1, 1, 1, 256]),
}


def plant(kind: str, clean: Path, config_file: Path, root: Path) -> list[str]:
    """Copies `clean` to `root`, and returns the arguments of `pcdet check`."""
    shutil.copytree(clean, root)
    changes = MISTAKES[kind](root, load_config(config_file))
    return ["--cfg", str(config_file), "--set", "DATA_CONFIG.DATA_PATH", str(root), *changes]
