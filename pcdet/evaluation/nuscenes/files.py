"""The nuScenes metric on a result file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pcdet.console import log
from pcdet.datasets.nuscenes.catalogue import find_tables, read_catalogue
from pcdet.datasets.nuscenes.splits import split_scenes
from pcdet.errors import DataError
from pcdet.evaluation.nuscenes.metric import NuScenesReport, evaluate_nuscenes
from pcdet.io.nuscenes_boxes import read_results

_USUAL_SWEEPS = 10  # so that what training prepared serves here too


def evaluate_result_file(labels: Path, predictions: Path, split: Path | None) -> NuScenesReport:
    """`labels` holds the tables. Without a `split`, the samples are those of the scenes that the file touches."""
    tokens, found = read_results(predictions)
    tables = find_tables(labels.resolve(), labels.resolve().name)
    catalogue = read_catalogue(tables, _USUAL_SWEEPS)
    given = catalogue.rows_of(tokens, predictions)
    scenes = split_scenes(split.stem, tables.name, [split.parent]) if split else catalogue.scenes[given]
    scored = np.isin(catalogue.scenes, scenes)
    if not scored.any() or not scored[given].all():
        problem = "the file has samples from outside the split" if scored.any() else "there is no sample to score"
        raise DataError(problem, path=predictions, fix="name the split that the results are for")
    if missing := scored.sum() - len(given):
        log.warning(f"{missing} samples are not in {predictions}, and count as no detections")
    log.info(f"{scored.sum()} samples:")
    truth = catalogue.labels[scored[catalogue.labels.samples]]
    return evaluate_nuscenes(truth, replace(found, samples=given[found.samples]), catalogue.ego_positions)
