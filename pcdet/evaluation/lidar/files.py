"""Labels and predictions in any format that pcdet reads, frame by frame, for `pcdet evaluate --metric lidar`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pcdet.console import log
from pcdet.datasets.custom.layout import natural_order, scan_folders
from pcdet.datasets.custom.project import Frame, read_label_files, read_project
from pcdet.datasets.label_formats.kitti import has_kitti_lines, is_empty
from pcdet.errors import DataError, first_few
from pcdet.evaluation.report.page import EvaluatedFrames
from pcdet.inference.writers import is_prediction, read_prediction
from pcdet.io.documents import expecting
from pcdet.io.kitti_labels import read_objects
from pcdet.io.labels.boxes import name_key
from pcdet.io.labels.text import read_text_scores
from pcdet.io.pickles import read_pickle
from pcdet.io.rows import read_rows
from pcdet.io.scans import read_cloud
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

_LABEL_SUFFIXES = (".json", ".txt", ".csv")


def read_evaluated_frames(
    labels: Path, predictions: Path, split: Path | None, classes: Sequence[str] | None
) -> EvaluatedFrames:
    """Pair labelled frames with their predictions, both in the scans' own coordinates.

    Args:
        labels: A folder of scans with labels, as `pcdet init` takes it, or a folder of label files alone.
        predictions: A folder with a file for each frame, or an evaluation's `result.pkl`.
        split: A file that lists the frames to score. By default, all that are labelled.
        classes: Those to score. By default, all names among the labels.

    Raises:
        DataError: If a file is unreadable or ambiguous, or a frame lacks its labels or its predictions.
    """
    frames = _labelled_frames(labels)
    if split is not None:
        frames = _listed_frames(frames, split)
    found = _predictions_of(frames, predictions)
    if missing := [name for name in frames if name not in found]:
        problem = f"{len(missing)} of the {len(frames)} labelled frames have no predictions: {first_few(missing)}"
        raise DataError(
            problem, path=predictions, fix="name the files like the frames, or list those to score in --split"
        )

    truth = [_labels_of(frame) for frame in frames.values()]
    label_names = sorted({name for frame in truth for name in frame.names.tolist()})
    spellings = {name_key(name): name for name in [*label_names, *(classes or ())]}
    class_names = list(dict.fromkeys(spellings[name_key(name)] for name in classes or label_names))
    if not class_names:
        raise DataError("the frames have no labelled objects", path=labels, fix="give frames that have some")
    detections = [_respelt(found[name], spellings) for name in frames]
    if unscored := sorted({name for frame in detections for name in frame.names.tolist()} - set(class_names)):
        log.warning(f"Detections of {first_few(unscored, 8)} are not scored. The classes are {', '.join(class_names)}")

    scans = [frame.scan for frame in frames.values()]

    def points(index: int) -> Array | None:
        return read_cloud(scans[index]).xyz if scans[index].is_file() else None

    return EvaluatedFrames(
        list(frames), [_respelt(frame, spellings) for frame in truth], detections, class_names, points
    )


def _labelled_frames(folder: Path) -> dict[str, Frame]:
    if any(scan_folders(folder)) and not _holds_labels_alone(folder):
        project = read_project(folder)
    else:
        project = read_label_files(folder, _files_in(folder))
    for doubt in project.doubts:
        raise DataError(
            doubt.problem, path=doubt.path, fix="score a checkpoint with `pcdet test`, whose config decides"
        )
    if not project.labelled:
        raise DataError("the folder has no labels", path=folder, fix="give a folder that `pcdet init` would read")
    return {frame.frame_id: frame for frame in project.labelled}


def _holds_labels_alone(folder: Path) -> bool:
    """A text file could be either, but scans would have their labels in a folder beside them."""
    entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    return all(path.suffix.lower() in _LABEL_SUFFIXES for path in entries)


def _files_in(folder: Path) -> dict[str, Path]:
    """By their paths below the folder, without suffixes such as `.pcd.json`. A tool's `_classes.json` is none."""
    if not folder.is_dir():
        raise DataError("no such folder", path=folder, fix="give a folder with a file for each frame")
    files: dict[str, Path] = {}
    for path in sorted(folder.rglob("[!._]*"), key=lambda path: natural_order(path.as_posix())):
        if path.suffix.lower() in _LABEL_SUFFIXES:
            name = path.relative_to(folder).with_suffix("").as_posix().removesuffix(".pcd")
            if files.setdefault(name, path) != path:
                raise DataError(f"{files[name].name} is for the same frame", path=path, fix="remove one of the two")
    return files


def _listed_frames(frames: Mapping[str, Frame], split: Path) -> dict[str, Frame]:
    names = [" ".join(row.fields) for row in read_rows(split)]
    unknown = [name for name in names if name not in frames]
    if unknown or not names:
        problem = f"it lists no frames, or some without labels: {first_few(unknown)}"
        raise DataError(problem, path=split, fix=f"give a name like {next(iter(frames))} on each line")
    return {name: frames[name] for name in names}


def _predictions_of(frames: Mapping[str, Frame], path: Path) -> dict[str, Boxes[Array]]:
    if path.suffix == ".pkl":
        with expecting("the results of an evaluation", path):
            return {str(record["frame_id"]): _recorded(record) for record in read_pickle(path)}

    frame_of_scan = {frame.scan.resolve(): name for name, frame in frames.items()}
    found = {}
    label_files = {}
    for name, file in _files_in(path).items():
        if is_prediction(file):
            stored = read_prediction(file)
            found[name if name in frames else frame_of_scan.get(stored.scan.resolve(), name)] = stored.objects
        elif name not in frames:
            continue
        elif (camera := frames[name].camera) and file.suffix == ".txt" and (is_empty(file) or has_kitti_lines(file)):
            objects = read_objects(file, scored=True)
            found[name] = Boxes(camera.lidar_boxes(objects, float), names=objects.names, scores=objects.score)
        else:
            label_files[name] = file
    return found | _labels_as_predictions(path, label_files)


def _recorded(record: Mapping[str, Array]) -> Boxes[Array]:
    boxes = np.asarray(record["boxes_lidar"], float)
    return Boxes(boxes, names=np.asarray(record["name"], str), scores=np.asarray(record["score"], float))


def _labels_as_predictions(folder: Path, files: Mapping[str, Path]) -> dict[str, Boxes[Array]]:
    """Of the label formats, only a table with a header can have scores."""
    project = read_label_files(folder, files)
    for doubt in project.doubts:
        raise DataError(doubt.problem, path=doubt.path, fix="write the predictions as json, or as text")
    found = {}
    without_scores = 0
    for frame in project.labelled:
        objects = _labels_of(frame)
        scores = read_text_scores(files[frame.frame_id]) if "text" in frame.readings else None
        without_scores += scores is None and len(objects) > 0
        found[frame.frame_id] = objects.replace(scores=np.ones(len(objects)) if scores is None else scores)
    if without_scores:
        log.warning(f"{folder}: {without_scores} files have no scores, so their boxes all count as 1, which lowers AP")
    return found


def _labels_of(frame: Frame) -> Boxes[Array]:
    assert frame.labels is not None
    return Boxes(frame.labels.boxes, names=frame.labels.names)


def _respelt(objects: Boxes[Array], spellings: Mapping[str, str]) -> Boxes[Array]:
    """Names that differ only in letter case or spacing are one class."""
    return objects.replace(
        names=np.array([spellings.get(name_key(name), name) for name in objects.names.tolist()], str)
    )
