"""Writes simulated scenes as a user might have them: a folder of scans, and one of text labels."""

import io
from pathlib import Path

import numpy as np

from pcdet.console import log, track
from pcdet.datasets.simulated.files import claim_folder, write_file
from pcdet.datasets.simulated.lidar import LEAST_HITS, scan
from pcdet.datasets.simulated.street import random_street
from pcdet.io.labels.boxes import Labels
from pcdet.io.labels.text import format_text_labels
from pcdet.structures.geometry import Array


def write_dataset(root: Path, train: int, val: int, seed: int = 0) -> None:
    """Write `train + val` frames to `points/` and `labels/`, with intensities from 0 to 255, and no split lists."""
    claim_folder(root)
    frame_count = train + val
    for number in track(range(frame_count), "Simulating", frame_count):
        rng = np.random.default_rng([seed, number])
        street = random_street(rng)
        scanned = scan(street, rng)
        cars = street.cars[scanned.hits >= LEAST_HITS]
        labels = Labels(cars, np.full(len(cars), "car"))
        write_file(root / "points" / f"{number:06}.npy", _npy_file(scanned.points))
        write_file(root / "labels" / f"{number:06}.txt", format_text_labels(labels).encode())
    log.info(f"{frame_count} scenes are in {root}. They are simulated, not real data.")


def _npy_file(points: Array) -> bytes:
    intensities = (255 * points[:, 3]).round()
    content = io.BytesIO()
    np.save(content, np.column_stack([points[:, :3], intensities]))
    return content.getvalue()
