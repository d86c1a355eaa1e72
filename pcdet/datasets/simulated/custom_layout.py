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


def write_dataset(root: Path, train: int, val: int, seed: int = 0) -> None:
    """With intensities from 0 to 255, and no split lists."""
    claim_folder(root)
    for number in track(range(train + val), "Simulating", train + val):
        rng, content = np.random.default_rng([seed, number]), io.BytesIO()
        street = random_street(rng)
        seen = scan(street, rng)
        np.save(content, np.column_stack([seen.points[:, :3], (255 * seen.points[:, 3]).round()]))
        cars = street.cars[seen.hits >= LEAST_HITS]
        write_file(root / "points" / f"{number:06}.npy", content.getvalue())
        write_file(
            root / "labels" / f"{number:06}.txt", format_text_labels(Labels(cars, np.full(len(cars), "car"))).encode()
        )
    log.info(f"{train + val} scenes are in {root}. They are simulated, not real data.")
