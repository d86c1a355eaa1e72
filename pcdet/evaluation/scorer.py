"""What an evaluation needs to know about a data set's benchmark."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcdet.datasets.source import Source
from pcdet.structures.boxes import FrameBoxes


class Scores(NamedTuple):
    metrics: dict[str, float]
    table: str


class Scorer(ABC):
    """Making one checks what it can, so that a mistake shows before training and not after."""

    headline_name: str

    def __init__(self, source: Source) -> None:
        self.source = source

    def records(self, detections: Sequence[FrameBoxes]) -> list[dict[str, Any]]:
        """The content of `result.pkl`. Boxes are in the files' own coordinates."""
        records, numbers = [], {name: number for number, name in enumerate(self.source.class_names, 1)}
        for index, (boxes, names, scores) in enumerate(detections):
            if (origin := self.source.origin(index)).any():
                boxes = np.column_stack([boxes[:, :3] + origin, boxes[:, 3:]])
            labels = np.array([numbers[name] for name in names], np.int64)
            own = {"name": names, "score": scores, "boxes_lidar": boxes, "pred_labels": labels}
            records.append(own | {"frame_id": self.source.frame_ids[index]})
        return records

    def submit(self, detections: Sequence[FrameBoxes], folder: Path) -> None:  # noqa: B027
        """Write the files that the benchmark's server takes."""

    @abstractmethod
    def score(self, detections: Sequence[FrameBoxes], folder: Path) -> Scores: ...

    @abstractmethod
    def headline(self, metrics: dict[str, float]) -> float:
        """The figure by which checkpoints are ranked."""
