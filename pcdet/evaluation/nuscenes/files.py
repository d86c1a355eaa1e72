"""The nuScenes metric on a result file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pcdet.console import log
from pcdet.datasets.nuscenes.catalogue import find_tables, read_catalogue
from pcdet.datasets.nuscenes.splits import split_scenes
from pcdet.errors import DataError
from pcdet.evaluation.nuscenes.metric import evaluate_nuscenes
from pcdet.evaluation.nuscenes.report import NuScenesReport
from pcdet.io.nuscenes_boxes import read_results

_USUAL_SWEEPS = 10  # so that what training prepared serves here too


def evaluate_result_file(labels: Path, predictions: Path, split: Path | None) -> NuScenesReport:
    """Score a file in the format that the benchmark's server takes.

    Args:
        labels: The folder of nuScenes' tables.
        predictions: The result file. A sample that it lacks counts as no detections.
        split: A list of scenes, or the name of one of nuScenes' splits. Without it, the samples are those of the
            scenes that the file touches.

    Raises:
        DataError: If a file is malformed, or the results are for another split.
    """
    tokens, detections = read_results(predictions)
    tables = find_tables(labels.resolve(), labels.resolve().name)
    catalogue = read_catalogue(tables, _USUAL_SWEEPS)
    predicted_rows = catalogue.rows_of(tokens, predictions)

    if split:
        is_scored = np.isin(catalogue.scenes, split_scenes(split.stem, tables.name, [split.parent]))
    else:
        is_scored = np.isin(catalogue.scenes, catalogue.scenes[predicted_rows])

    fix = "name the split that the results are for"
    if not is_scored.any():
        raise DataError("there is no sample to score", path=predictions, fix=fix)
    if not is_scored[predicted_rows].all():
        raise DataError("the file has samples from outside the split", path=predictions, fix=fix)
    missing = is_scored.sum() - len(predicted_rows)
    if missing:
        log.warning(f"{missing} samples are not in {predictions}, and count as no detections")

    log.info(f"{is_scored.sum()} samples:")
    split_labels = catalogue.labels[is_scored[catalogue.labels.samples]]
    detections = replace(detections, samples=predicted_rows[detections.samples])  # numbered as the labels' are
    return evaluate_nuscenes(split_labels, detections, catalogue.ego_positions)
