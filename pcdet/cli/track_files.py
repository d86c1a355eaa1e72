"""The three kinds of input of `pcdet track`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pcdet.cli.inputs import METRES_PER_UNIT
from pcdet.console import log
from pcdet.datasets.conventions import LabelSettings
from pcdet.datasets.custom.layout import list_folder
from pcdet.errors import DataError, PcdetError, counted
from pcdet.inference.outputs import FileOutput
from pcdet.inference.predictor import USUAL_THRESHOLD
from pcdet.inference.prelabels import PrelabelWriter
from pcdet.inference.tracking import calibration, nuscenes_files
from pcdet.inference.tracking.kitti_files import read_kitti_recording, write_kitti_tracks
from pcdet.inference.tracking.live import Timing, scaled
from pcdet.inference.tracking.offline import track_offline
from pcdet.inference.tracking.prediction_files import as_recording, read_sequences
from pcdet.inference.tracking.recording import DetectedRecording, track_online
from pcdet.inference.tracking.tracker import USUAL_PERIOD
from pcdet.inference.writers import JsonWriter
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

NUSCENES_FILE = "results_tracking.json"


def track_files(args: argparse.Namespace) -> None:
    """Tell what the input is, and track it."""
    source: Path = args.detections
    if not source.exists():
        raise DataError("no such file or folder", path=source, fix="give a folder of detections")
    if args.out.resolve() == source.resolve():
        raise PcdetError("the tracks would replace the detections", path=args.out, fix="choose another --out")
    if args.tables:
        _track_nuscenes(args)
        return

    entries = list_folder(source) if source.is_dir() else [source]
    kitti_files = [path for path in entries if path.suffix.lower() == ".txt" and path != args.poses]
    predictions = [path for path in source.rglob("[!.]*.json") if not path.resolve().is_relative_to(args.out.resolve())]
    if predictions and not kitti_files:
        _track_predictions(predictions, args)
    elif kitti_files and not predictions:
        _track_kitti(kitti_files, args)
    else:
        fix = "give a folder with only one of the two; for a nuScenes result file, add --tables"
        raise DataError("this is neither predictions in json nor KITTI tracking files", path=source, fix=fix)


def _track_predictions(files: Sequence[Path], args: argparse.Namespace) -> None:
    sequences = read_sequences(args.detections, files)
    if args.poses and len(sequences) > 1:
        raise PcdetError(f"--poses is for one sequence, not {len(sequences)}", fix="track them one after the other")
    scale = METRES_PER_UNIT[args.unit]
    writer: JsonWriter | PrelabelWriter = JsonWriter()
    if args.format != "json":
        writer = PrelabelWriter(args.format, args.out, LabelSettings(scale=scale), scale, with_track_ids=True)
    scans = {name: stored.scan for sequence in sequences for name, stored in sequence.items()}
    output = FileOutput(writer, args.out, scans, args.overwrite)

    recordings = [as_recording(sequence, Timing(args.period, args.poses), scale) for sequence in sequences]
    tracked = _track(recordings, USUAL_THRESHOLD, args)
    for sequence, recording, objects in zip(sequences, recordings, tracked, strict=True):
        frames = recording.by_frame(objects.replace(boxes=scaled(objects.boxes, 1 / scale)))
        for (name, stored), frame in zip(sequence.items(), frames, strict=True):
            output.write_named(frame, name, stored.scan, stored.header)
    _report(recordings, tracked, args.out)


def _track_kitti(files: Sequence[Path], args: argparse.Namespace) -> None:
    _refuse_flags(args, "KITTI's files", {"poses": None, "format": "json", "unit": "m"})
    targets = [_free_target(args.out / path.name, path, args.overwrite) for path in files]
    recordings = [read_kitti_recording(path, args.period or USUAL_PERIOD) for path in files]
    if args.score_threshold is None:
        stored = Boxes.concatenate([recording.objects for recording in recordings])
        recordings = calibration.calibrated(recordings)
        _report_calibration(stored, np.concatenate([recording.objects.scores for recording in recordings]))
    tracked = _track(recordings, calibration.THRESHOLD, args)
    for target, objects in zip(targets, tracked, strict=True):
        write_kitti_tracks(target, objects)
    _report(recordings, tracked, args.out)


def _track_nuscenes(args: argparse.Namespace) -> None:
    _refuse_flags(args, "nuScenes' results", {"poses": None, "period": None, "format": "json", "unit": "m"})
    target = _free_target(args.out / NUSCENES_FILE, args.detections, args.overwrite)
    results = nuscenes_files.NuScenesResults(args.detections, args.tables)
    tracked = _track(results.recordings, nuscenes_files.THRESHOLD, args)
    results.write(target, tracked)
    _report(results.recordings, tracked, args.out)


def _track(
    recordings: Sequence[DetectedRecording], usual_threshold: float, args: argparse.Namespace
) -> list[Boxes[Array]]:
    threshold = usual_threshold if args.score_threshold is None else args.score_threshold
    method = track_offline if args.offline else track_online
    return [method(recording, threshold) for recording in recordings]


def _refuse_flags(args: argparse.Namespace, kind: str, defaults: dict[str, object]) -> None:
    for flag, default in defaults.items():
        if getattr(args, flag) != default:
            raise PcdetError(f"--{flag} does not apply to {kind}", fix="leave it out")


def _free_target(target: Path, source: Path, overwrite: bool) -> Path:
    if target.exists() and target.samefile(source):
        raise PcdetError("the tracks would replace the detections", path=target, fix="choose another --out")
    if target.exists() and not overwrite:
        raise PcdetError("the file exists", path=target, fix="choose another --out, or add --overwrite")
    return target


def _report_calibration(stored: Boxes[Array], shares: Array) -> None:
    for name in np.unique(stored.names):
        lasting = stored.scores[(stored.names == name) & (shares >= calibration.THRESHOLD)]
        if len(lasting):
            log.info(f"{name}: detections mostly last from a score of {lasting.min():.4g}, so those start tracks")
        else:
            log.warning(f"{name}: detections of no score mostly last, so there are no tracks; give --score_threshold")


def _report(recordings: Sequence[DetectedRecording], tracked: Sequence[Boxes[Array]], folder: Path) -> None:
    tracks = counted(sum(len(np.unique(objects.track_ids)) for objects in tracked), "track")
    detections = sum(len(recording.objects) for recording in recordings)
    scans = counted(sum(len(recording.times) for recording in recordings), "scan")
    boxes = sum(map(len, tracked))
    log.info(f"{tracks} with {boxes:,} boxes, from {detections:,} in {scans}. The files are in {folder.absolute()}")
