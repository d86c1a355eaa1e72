"""What a folder of scans and labels is like: all that a config says about the data itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.autoconfig.classes import Classes, choose_classes
from pcdet.autoconfig.held_out import choose_split
from pcdet.autoconfig.scan_sample import (
    Origin,
    SampledScan,
    common_names,
    find_convention,
    find_intensity_range,
    find_origin,
    guess_bin_columns,
    labels_of,
    read_scans,
    subtract_origin,
)
from pcdet.checks.label_conventions import changed_flags
from pcdet.checks.subsampling import spread_over
from pcdet.console import log
from pcdet.datasets.conventions import LabelSettings
from pcdet.datasets.custom.project import Frame, Project, read_project
from pcdet.errors import DataError
from pcdet.io.scans import FieldNames
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

Block = dict[str, Any]  # a part of a config

_SAMPLED_SCANS = 60


@dataclass(frozen=True)
class DataFacts:
    """What `study` found.

    Attributes:
        project: The folder's frames and labels.
        class_counts: The classes, each with its number of training labels.
        num_training_frames: How many frames are trained on.
        split_keys: The keys of DATA_CONFIG that state the split.
        scan_keys: The keys of DATA_CONFIG.SCANS that differ from their defaults.
        label_keys: The same for DATA_CONFIG.LABELS.
        has_intensity: Whether the scans have an intensity that varies.
        camera_view_only: Whether only what a camera sees is labelled.
        gt_boxes: The labels of the classes, with their `names`, in the model's frame.
        clouds: float32 `[P, 3]` for each of some scans, in the model's frame.
    """

    project: Project
    class_counts: dict[str, int]
    num_training_frames: int
    split_keys: Block
    scan_keys: Block
    label_keys: Block
    has_intensity: bool
    camera_view_only: bool
    gt_boxes: Boxes[Array]
    clouds: list[Array]

    def boxes_of(self, name: str) -> Array:
        """`[N, 7]`: the labels of one class. There may be none, if only the sampled scans' labels could be placed."""
        return self.gt_boxes.boxes[self.gt_boxes.names == name]


def study(root: Path, classes: Sequence[str] | None, columns: int | None, fields: FieldNames) -> DataFacts:
    """Read all labels of a folder, and some of its scans.

    Args:
        root: The folder.
        classes: The classes to train on. By default, every name in the training labels.
        columns: How many values a point has in a `.bin` file. By default it is worked out.
        fields: The names of the scans' columns, if they are not the usual ones.

    Raises:
        DataError: If there is nothing to train on, or most scans are unreadable.
    """
    project = _read_labelled_project(root)
    split = choose_split(project)
    chosen = choose_classes(project, split.training_frames, classes)
    listed = ", ".join(f"{name} ({count})" for name, count in chosen.counts.items())
    log.info(f"{len(project.frames)} scans, {len(project.labelled)} of them with {project.tool} labels")
    log.info(f"Classes: {listed}")

    labelled = project.labelled
    sampled_frames = [labelled[index] for index in spread_over(len(labelled), _SAMPLED_SCANS)]
    columns = columns or guess_bin_columns(sampled_frames)
    scans = read_scans(sampled_frames, columns, fields)
    convention = find_convention(scans)
    origin = find_origin(project, scans, convention)
    intensity_range = find_intensity_range(scans)
    camera_view_only = all(_labels_are_in_view(frame) for frame in labelled)

    gt_boxes = _placed_labels(project, scans, origin, convention, chosen)
    if len(gt_boxes) == 0:
        raise DataError("the scans that were sampled have no label of the classes", path=root, fix="name more classes")

    scan_keys = {
        "COLUMNS": columns,
        "FIELDS": fields or common_names(scans),
        "INTENSITY_RANGE": intensity_range,
        "ORIGIN": origin,
    }
    label_keys = {**changed_flags(LabelSettings(), convention), "IGNORE": chosen.ignored}
    return DataFacts(
        project=project,
        class_counts=chosen.counts,
        num_training_frames=len(split.training_frames),
        split_keys=split.config_keys,
        scan_keys=without_empty_values(scan_keys),
        label_keys=without_empty_values(label_keys),
        has_intensity=intensity_range is not None,
        camera_view_only=camera_view_only,
        gt_boxes=gt_boxes,
        clouds=[_placed_points(scan, origin, camera_view_only) for scan in scans],
    )


def without_empty_values(block: Block) -> Block:
    """Leave out the keys that are false, empty or None, which are their defaults."""
    return {key: value for key, value in block.items() if value}


def _read_labelled_project(root: Path) -> Project:
    project = read_project(root)
    if not any(len(labels_of(frame).names) for frame in project.labelled):
        problem = f"{len(project.frames)} scans were found, but no labels"
        fix = (
            "put a label file for each scan in labels/, beside the scans' folder (docs/custom-data.md has the layouts)"
        )
        raise DataError(problem, path=root, fix=fix)
    return project


def _placed_labels(
    project: Project, scans: Sequence[SampledScan], origin: Origin, convention: LabelSettings, classes: Classes
) -> Boxes[Array]:
    """The labels of the classes in the model's frame. With an origin for each scan, only the sampled scans'."""
    if origin == "each_scan":
        frames_with_origins = [(scan.frame, scan.centre) for scan in scans]
    else:
        frames_with_origins = [(frame, np.array(origin, float)) for frame in project.labelled]

    parts = []
    for frame, frame_origin in frames_with_origins:
        labels = labels_of(frame)
        boxes = subtract_origin(convention.decode(labels.boxes), frame_origin)
        names = np.array([classes.spell(name) for name in labels.names], str)
        parts.append(Boxes(boxes, names=names))
    placed = Boxes.concatenate(parts)
    return placed[np.isin(placed.names, list(classes.counts))]


def _placed_points(scan: SampledScan, origin: Origin, camera_view_only: bool) -> Array:
    """float32 `[P, 3]`: the points that the model would be given, in its frame."""
    xyz = scan.cloud.xyz
    if camera_view_only and scan.frame.camera:
        xyz = xyz[scan.frame.camera.sees(xyz)]
    if origin == "each_scan":
        return (xyz - scan.centre).astype(np.float32)
    return (xyz - np.array(origin)).astype(np.float32)


def _labels_are_in_view(frame: Frame) -> bool:
    """Whether the frame has a camera that sees all its labels, if only in part."""
    camera = frame.camera
    if camera is None:
        return False
    labels = labels_of(frame)
    is_ahead = labels.boxes[:, :3] @ camera.camera_from_lidar[2, :3] > 0
    rectangles = camera.objects(labels.boxes, labels.names, np.zeros(len(labels.names))).bbox
    reaches_into_the_image = rectangles[:, 2] > rectangles[:, 0]
    return bool((is_ahead & reaches_into_the_image).all())
