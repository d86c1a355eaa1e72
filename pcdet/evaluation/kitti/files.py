"""The KITTI metric on folders of text files, one for each frame."""

from collections.abc import Sequence
from pathlib import Path

from pcdet.console import log
from pcdet.datasets.kitti.splits import read_frame_list
from pcdet.errors import DataError, first_few
from pcdet.evaluation.kitti.metric import evaluate_kitti
from pcdet.evaluation.kitti.report import KittiReport
from pcdet.io.kitti_labels import NO_OBJECTS, KittiObjects, kitti_spelling, read_objects

_BENCHMARK_CLASSES = ("Car", "Pedestrian", "Cyclist")
_NEARLY_ALL = 0.9  # of the labelled frames


def evaluate_folders(labels: Path, predictions: Path, split: Path | None, classes: Sequence[str] | None) -> KittiReport:
    """Score a folder of result files.

    Args:
        labels: The folder of label files.
        predictions: The folder of result files. A frame without one counts as no detections.
        split: A list of the frames to score. Without it they are those with a result file, or all if nearly all
            have one.
        classes: The classes to score. By default Car, Pedestrian and Cyclist, where they occur.

    Raises:
        DataError: If a file is malformed, or there is no frame or class to score.
    """
    labelled = _frames_in(labels)
    predicted = _frames_in(predictions)
    frames = _implied_frames(labelled, predicted)
    if split:
        frames = read_frame_list(split, labels)
    if not frames:
        raise DataError("the list has no frames", path=split, fix="write one frame number on each line")

    missing = [frame for frame in frames if frame not in predicted]
    if missing:
        log.warning(
            f"{len(missing)} frames have no file in {predictions}, and count as no detections: {first_few(missing)}"
        )
    unscored = labelled - set(frames)
    if unscored and not split:
        log.warning(
            f"{len(unscored)} labelled frames have no prediction file and are not scored. To count them, give --split"
        )

    label_objects = [read_objects(labels / f"{frame}.txt") for frame in frames]
    detections = []
    for frame in frames:
        if frame in predicted:
            detections.append(read_objects(predictions / f"{frame}.txt", scored=True))
        else:
            detections.append(NO_OBJECTS)

    if classes:
        class_names = [kitti_spelling(name) for name in classes]
    else:
        class_names = _benchmark_classes_among(label_objects + detections, labels)
    log.info(f"{len(frames)} frames:")
    return evaluate_kitti(label_objects, detections, class_names)


def _frames_in(folder: Path) -> set[str]:
    """The names of the folder's text files, less the hidden ones."""
    if not folder.is_dir():
        raise DataError("no such folder", path=folder, fix="give the folder that holds a .txt file for each frame")
    frames = {path.stem for path in folder.glob("[!.]*.txt")}
    if not frames:
        fix = "give the folder that holds one for each frame"
        raise DataError("the folder has no .txt files", path=folder, fix=fix)
    return frames


def _implied_frames(labelled: set[str], predicted: set[str]) -> list[str]:
    """KITTI's label folder holds both splits, but some detectors write no file where they find nothing."""
    if len(predicted) >= _NEARLY_ALL * len(labelled):
        return sorted(labelled | predicted)
    return sorted(predicted)


def _benchmark_classes_among(frames: Sequence[KittiObjects], folder: Path) -> list[str]:
    """Those of the benchmark's three classes that occur. `folder` is named in the error if none does."""
    present = set(KittiObjects.concatenate(frames).names.tolist())
    class_names = [name for name in _BENCHMARK_CLASSES if name in present]
    if not class_names:
        listed = first_few(sorted(present), 6) or "none"
        problem = f"no object is a Car, Pedestrian or Cyclist; the files have {listed}"
        raise DataError(problem, path=folder, fix="name the classes with --classes")
    return class_names
