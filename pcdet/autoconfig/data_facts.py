"""What a folder of scans and labels is like: all that a config says about the data itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcdet.autoconfig.classes import Classes, choose_classes
from pcdet.autoconfig.held_out import choose_split
from pcdet.autoconfig.label_format import settle_formats
from pcdet.autoconfig.scan_sample import (
    Origin,
    SampledScan,
    common_names,
    decoded_labels,
    find_convention,
    find_intensity_range,
    find_origin,
    find_rotation,
    guess_bin_columns,
    labels_of,
    read_scans,
    subtract_origin,
)
from pcdet.autoconfig.units import find_label_scale, find_scan_scale, report_units
from pcdet.checks.label_conventions import changed_flags
from pcdet.checks.object_shapes import follow_the_axes, true_flips
from pcdet.checks.subsampling import spread_over
from pcdet.console import log
from pcdet.datasets.conventions import LabelSettings
from pcdet.datasets.custom.project import Frame, Project, read_project
from pcdet.datasets.mounting import Mounting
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
        true_flips: If the boxes follow the axes, the axes along which a flip keeps them true. Otherwise None.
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
    true_flips: list[str] | None
    gt_boxes: Boxes[Array]
    clouds: list[Array]

    def boxes_of(self, name: str) -> Array:
        """`[N, 7]`: the labels of one class. There may be none, if only the sampled scans' labels could be placed."""
        return self.gt_boxes.boxes[self.gt_boxes.names == name]


class Hints(NamedTuple):
    """What the user has said about the data. Whatever is left empty is worked out.

    Attributes:
        classes: The classes to train on. By default, every name in the training labels.
        columns: How many values a point has in a `.bin` file.
        fields: The names of the scans' columns, if they are not the usual ones.
        label_formats: The formats of the label files.
        label_folder: The name of their folder.
        scale: The metres in a unit of the labels.
    """

    classes: Sequence[str] | None
    columns: int | None
    fields: FieldNames
    label_formats: Sequence[str]
    label_folder: str | None
    scale: float | None


def study(root: Path, hints: Hints) -> DataFacts:
    """Read all labels of a folder, and some of its scans.

    Raises:
        DataError: If there is nothing to train on, most scans are unreadable, or the files leave their meaning open.
    """
    project = _read_labelled_project(root, hints)
    sampled_frames = [project.labelled[index] for index in spread_over(len(project.labelled), _SAMPLED_SCANS)]
    columns = hints.columns or guess_bin_columns(sampled_frames)
    scans = read_scans(sampled_frames, columns, hints.fields)

    label_scale = hints.scale or find_label_scale(project)
    scan_scale = find_scan_scale(scans, label_scale)
    report_units(scan_scale, label_scale)

    def read_in_metres(frames: Sequence[Frame]) -> list[SampledScan]:
        return [scan.mounted(Mounting(scan_scale)) for scan in read_scans(frames, columns, hints.fields)]

    project = settle_formats(project, read_in_metres, label_scale)
    settled = {frame.frame_id: frame for frame in project.frames}
    scans = [scan.mounted(Mounting(scan_scale))._replace(frame=settled[scan.frame.frame_id]) for scan in scans]
    log.info(f"{len(project.frames)} scans, {len(project.labelled)} of them with {project.formats[0]} labels")

    split = choose_split(project)
    chosen = choose_classes(project, split.training_frames, hints.classes)
    log.info(f"Classes: {', '.join(f'{name} ({count})' for name, count in chosen.totals.items())}")

    convention = find_convention(scans, project.labelled, label_scale)
    labels = decoded_labels(project.labelled, convention)
    levelling = Mounting(rotation=find_rotation(scans, labels.boxes))
    scans = [scan.mounted(levelling) for scan in scans]
    origin = find_origin(scans, levelling.level_boxes(labels.boxes))
    intensity_range = find_intensity_range(scans)
    camera_view_only = _only_the_view_is_labelled(project)

    gt_boxes = _placed_labels(project, scans, origin, convention, levelling, chosen)
    if len(gt_boxes) == 0:
        raise DataError("the scans that were sampled have no label of the classes", path=root, fix="name more classes")

    scan_keys = {
        "COLUMNS": columns,
        "FIELDS": hints.fields or common_names(scans),
        "INTENSITY_RANGE": intensity_range,
        "SCALE": scan_scale != 1 and scan_scale,
        "ROTATION": any(levelling.rotation) and list(levelling.rotation),
        "ORIGIN": origin,
    }
    label_keys = {
        "FORMAT": _one_or_all(project.formats),
        "FOLDER": hints.label_folder,
        "SCALE": label_scale != 1 and label_scale,
        **changed_flags(LabelSettings(), convention),
        "FACING_Y": convention.facing_y,
        "IGNORE": chosen.ignored,
    }
    return DataFacts(
        project=project,
        class_counts=chosen.counts,
        num_training_frames=len(split.training_frames),
        split_keys=split.config_keys,
        scan_keys=without_empty_values(scan_keys),
        label_keys=without_empty_values(label_keys),
        has_intensity=intensity_range is not None,
        camera_view_only=camera_view_only,
        true_flips=_true_flips(labels, chosen),
        gt_boxes=gt_boxes,
        clouds=[_placed_points(scan, origin, levelling, camera_view_only) for scan in scans],
    )


def without_empty_values(block: Block) -> Block:
    """Leave out the keys that are false, empty or None, which are their defaults."""
    return {key: value for key, value in block.items() if value}


def _one_or_all(names: list[str]) -> str | list[str]:
    if len(names) == 1:
        return names[0]
    return names


def _read_labelled_project(root: Path, hints: Hints) -> Project:
    project = read_project(root, hints.label_formats, hints.label_folder)
    if project.rival_folders:
        problem = (
            f"{' and '.join(path.name for path in project.rival_folders)} have different labels for the same scans"
        )
        raise DataError(problem, path=project.rival_folders[0].parent, fix="name one with --label_folder")
    if not project.formats:
        problem = f"{len(project.frames)} scans were found, but no labels"
        fix = "put a label file for each scan in labels/, beside the scans' folder (see docs/label-formats.md)"
        raise DataError(problem, path=root, fix=fix)
    return project


def _true_flips(labels: Boxes[Array], classes: Classes) -> list[str] | None:
    boxes = labels.boxes[[classes.spell(name) in classes.counts for name in labels.names]]
    if not follow_the_axes(boxes):
        return None
    log.info("The boxes follow the axes, so scenes are not rotated, and flipped only where that keeps the headings")
    return true_flips(boxes)


def _placed_labels(
    project: Project,
    scans: Sequence[SampledScan],
    origin: Origin,
    convention: LabelSettings,
    levelling: Mounting,
    classes: Classes,
) -> Boxes[Array]:
    """The labels of the classes in the model's frame. With an origin for each scan, only the sampled scans'."""
    if origin == "each_scan":
        frames_with_origins = [(scan.frame, scan.centre) for scan in scans]
    else:
        frames_with_origins = [(frame, np.array(origin, float)) for frame in project.labelled]

    parts = []
    for frame, frame_origin in frames_with_origins:
        labels = labels_of(frame)
        boxes = subtract_origin(levelling.level_boxes(convention.decode(labels.boxes)), frame_origin)
        names = np.array([classes.spell(name) for name in labels.names], str)
        parts.append(Boxes(boxes, names=names))
    placed = Boxes.concatenate(parts)
    return placed[np.isin(placed.names, list(classes.counts))]


def _placed_points(scan: SampledScan, origin: Origin, levelling: Mounting, camera_view_only: bool) -> Array:
    """float32 `[P, 3]`: the points that the model would be given, in its frame."""
    xyz = scan.cloud.xyz
    if camera_view_only and scan.frame.camera:
        xyz = xyz[scan.frame.camera.sees(levelling.tilted_points(xyz))]
    if origin == "each_scan":
        return (xyz - scan.centre).astype(np.float32)
    return (xyz - np.array(origin)).astype(np.float32)


def _only_the_view_is_labelled(project: Project) -> bool:
    if any(frame.camera and not frame.camera.has_image_size for frame in project.labelled):
        log.info("There are no images, so the camera's view is unknown, and the scans are not cropped to it")
        return False
    return all(_labels_are_in_view(frame) for frame in project.labelled)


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
