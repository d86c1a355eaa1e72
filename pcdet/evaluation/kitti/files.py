"""The KITTI metric on folders of text files."""

from collections.abc import Sequence
from pathlib import Path

from pcdet.console import log
from pcdet.datasets.kitti.splits import read_frame_list
from pcdet.errors import DataError, first_few
from pcdet.evaluation.kitti.metric import KittiReport, evaluate_kitti
from pcdet.io.kitti_labels import NO_OBJECTS, KittiObjects, kitti_spelling, read_objects

_BENCHMARK_CLASSES = ("Car", "Pedestrian", "Cyclist")
_NEARLY_ALL = 0.9


def evaluate_folders(labels: Path, predictions: Path, split: Path | None, classes: Sequence[str] | None) -> KittiReport:
    """Without a `split` list, the frames are those with a prediction file, or all if nearly all have one."""
    labelled, predicted = _frames_in(labels), _frames_in(predictions)
    frames = read_frame_list(split, labels) if split else _implied_frames(labelled, predicted)
    if not frames:
        raise DataError("the list has no frames", path=split, fix="write one frame number on each line")
    if missing := [frame for frame in frames if frame not in predicted]:
        log.warning(
            f"{len(missing)} frames have no file in {predictions}, and count as no detections: {first_few(missing)}"
        )
    if not split and (left := len(labelled - set(frames))):
        log.warning(f"{left} labelled frames have no prediction file and are not scored. To count them, give --split")
    truth = [read_objects(labels / f"{frame}.txt") for frame in frames]
    found = [
        read_objects(predictions / f"{frame}.txt", scored=True) if frame in predicted else NO_OBJECTS
        for frame in frames
    ]
    present = set(KittiObjects.concatenate(truth + found).names.tolist())
    names = (
        [kitti_spelling(name) for name in classes]
        if classes
        else [name for name in _BENCHMARK_CLASSES if name in present]
    )
    if not names:
        problem = f"no object is a Car, Pedestrian or Cyclist; the files have {first_few(sorted(present), 6) or 'none'}"
        raise DataError(problem, path=labels, fix="name the classes with --classes")
    log.info(f"{len(frames)} frames:")
    return evaluate_kitti(truth, found, names)


def _implied_frames(labelled: set[str], predicted: set[str]) -> list[str]:
    """KITTI's label folder holds both splits, but some detectors write no file where they find nothing."""
    return sorted(labelled | predicted if len(predicted) >= _NEARLY_ALL * len(labelled) else predicted)


def _frames_in(folder: Path) -> set[str]:
    if not folder.is_dir():
        raise DataError("no such folder", path=folder, fix="give the folder that holds a .txt file for each frame")
    if not (frames := {path.stem for path in folder.glob("[!.]*.txt")}):
        raise DataError(
            "the folder has no .txt files", path=folder, fix="give the folder that holds one for each frame"
        )
    return frames
