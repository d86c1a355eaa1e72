"""Frames to look at, with their labels and a model's detections."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.checks.scan_profile import spread_over
from pcdet.datasets.custom.project import Frame, read_project
from pcdet.datasets.scene import finite_points
from pcdet.datasets.source import Source
from pcdet.errors import DataError, nearest
from pcdet.inference.predictor import Predictor, Threshold
from pcdet.inference.writers import find_scans
from pcdet.io.scans import read_cloud
from pcdet.structures.boxes import FrameBoxes
from pcdet.visualization.birds_eye import NO_BOXES, View


class Choice(NamedTuple):
    frames: Sequence[str] | None
    most: int  # if no frames are named
    predictor: Predictor | None
    threshold: Threshold

    def among(self, names: list[str]) -> list[int]:
        for name in (name for name in self.frames or () if name not in names):
            raise DataError(f"there is no frame {name}", fix=f"name one like {nearest(name, names) or names[0]}")
        return [names.index(name) for name in self.frames] if self.frames else spread_over(len(names), self.most)


def views_of_files(paths: Sequence[Path], choice: Choice, columns: int | None) -> Iterator[View]:
    """In the files' own coordinates. A single folder's labels are shown as they are stored."""
    if len(paths) == 1 and paths[0].is_dir():
        frames = read_project(paths[0]).frames
    else:
        frames = [Frame(name, scan, None, None) for name, scan in find_scans(paths).items()]
    for index in choice.among([frame.frame_id for frame in frames]):
        name, scan, _, labels, *_ = frames[index]
        cloud = choice.predictor.read(scan) if choice.predictor else read_cloud(scan, columns)
        found = FrameBoxes(*choice.predictor(scan, choice.threshold)) if choice.predictor else NO_BOXES
        yield View(name, cloud.xyz, FrameBoxes(*labels) if labels else NO_BOXES, found)


def views_of_source(source: Source, choice: Choice) -> Iterator[View]:
    """As the model sees them."""
    for index in choice.among(source.frame_ids):
        scene, found = source.scene(index, finite_points(source.points(index))), NO_BOXES
        if choice.predictor:
            found = FrameBoxes(*choice.predictor.detect(scene.points, np.zeros(3), choice.threshold))
        yield View(scene.frame_id, scene.points, FrameBoxes(scene.boxes, scene.names), found)
