"""Runs a predictor over many scans, and writes a file for each."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from pcdet.console import log, track
from pcdet.errors import PcdetError, counted, raise_together
from pcdet.inference.predictor import Predictor, Threshold
from pcdet.inference.prelabels import PrelabelWriter
from pcdet.inference.writers import JsonWriter, is_prediction


def predict_files(
    predictor: Predictor,
    scans: Mapping[str, Path],
    folder: Path,
    file_format: str,
    threshold: Threshold,
    overwrite: bool,
) -> None:
    """Detect objects in every scan. One that fails does not keep the others from being done.

    Args:
        predictor: The trained detector.
        scans: The files, under the names that their results get.
        folder: Where the results go.
        file_format: `json`, or the name of a label format or of a tool that has several.
        threshold: The lowest score that is kept.
        overwrite: Whether files that are not earlier predictions may be replaced.

    Raises:
        PcdetError: Before anything is written, if a file is in the way. At the end, if any scans failed.
    """
    writer: JsonWriter | PrelabelWriter = JsonWriter()
    if file_format != "json":
        writer = PrelabelWriter(file_format, folder, predictor.data_settings.label_settings, predictor.scale)
    targets = {scan: writer.target(folder, name, scan) for name, scan in scans.items()}
    for scan, target in targets.items():
        _check_replaceable(target, scan, overwrite)

    class_counts: Counter[str] = Counter()
    errors = []
    for scan, target in track(targets.items(), "Detecting", len(targets)):
        try:
            prediction = predictor(scan, threshold)
            writer.write(target, prediction, scan)
        except PcdetError as error:
            errors.append(error)
            continue
        class_counts.update(prediction.names.tolist())

    scans_done = len(targets) - len(errors)
    if scans_done:
        objects = ", ".join(f"{count} {name}" for name, count in class_counts.most_common())
        log.info(f"Found {objects or 'nothing'} in {counted(scans_done, 'scan')}. The files are in {folder.absolute()}")
    raise_together(errors)


def _check_replaceable(target: Path, scan: Path, overwrite: bool) -> None:
    """An earlier prediction may always be replaced, and the scan itself never."""
    if not target.exists():
        return
    problem = "the file exists, and may hold someone's work"
    if target.samefile(scan):
        raise PcdetError(problem, path=target, fix="choose another --out")
    if not overwrite and not is_prediction(target):
        raise PcdetError(problem, path=target, fix="choose another --out, or add --overwrite")
