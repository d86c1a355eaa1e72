"""Runs a predictor over many scans, and writes the results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pcdet.console import log, track
from pcdet.errors import PcdetError, counted, raise_together
from pcdet.inference.outputs import Output
from pcdet.inference.predictor import Predictor, Threshold
from pcdet.inference.scan_sequences import ScanSequence
from pcdet.inference.sequence_detection import MountingSource, detect_in, mounted_for
from pcdet.inference.tracking.live import LiveTracking, Timing
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array


class PredictOptions(NamedTuple):
    """How to detect.

    Attributes:
        threshold: The lowest score that is kept, or with tracking that starts a track.
        mounting: Where a recording's rotation is taken from, or None for the default.
        timing: The scans' times and poses for tracking, or None not to track.
    """

    threshold: Threshold
    mounting: MountingSource
    timing: Timing | None


def predict_files(
    predictor: Predictor, sequences: Sequence[ScanSequence], output: Output, options: PredictOptions
) -> None:
    """Detect objects in every scan. One that fails does not keep the others from being done.

    Raises:
        PcdetError: At the end, if any scans failed.
    """
    errors: list[PcdetError] = []
    class_counts: Counter[str] = Counter()
    scans_done = 0
    try:
        for sequence in sequences:
            for objects in _predict_sequence(predictor, sequence, output, options, errors):
                class_counts.update(objects.names.tolist())
                scans_done += 1
    finally:
        output.close()

    if scans_done:
        found = ", ".join(f"{count} {name}" for name, count in class_counts.most_common())
        place = output.folder.absolute()
        log.info(f"Found {found or 'nothing'} in {counted(scans_done, 'scan')}. The files are in {place}")
    raise_together(errors)


def _predict_sequence(
    predictor: Predictor, sequence: ScanSequence, output: Output, options: PredictOptions, errors: list[PcdetError]
) -> Iterator[Boxes[Array]]:
    """Yield what was written for each scan, and add to `errors` for the others."""
    try:
        predictor = mounted_for(predictor, sequence, options.mounting)
        tracking = None
        threshold = options.threshold
        if options.timing is not None:
            tracking = LiveTracking(predictor, sequence, threshold, options.timing)
            threshold = None  # weak detections continue tracks

        for scan in track(sequence.scans(), "Detecting", len(sequence.paths)):
            try:
                objects = Boxes.of(detect_in(predictor, scan, threshold))
                if tracking is not None:
                    objects = tracking.follow(objects, scan)
                output.write(objects, scan)
            except PcdetError as error:
                errors.append(error)
                continue
            yield objects
    except PcdetError as error:  # as when a recording breaks off
        errors.append(error)
