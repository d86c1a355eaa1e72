"""Samples and batches as pure functions of the seed, the epoch and the position in it."""

import gc
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from pcdet.datasets.loading.collation import collate
from pcdet.datasets.pipeline import Pipeline
from pcdet.datasets.scene import Scene, finite_points, within
from pcdet.datasets.source import Source
from pcdet.errors import DataError
from pcdet.models import Batch
from pcdet.ops.backend import on_the_host
from pcdet.runtime.faults import classify, describe
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.structures.geometry import Array

T = TypeVar("T")
_PAUSES = (0.0, 0.2, 1.0)  # seconds before each new attempt, while memory is short
MAX_DRAWS = 10  # for a frame with boxes; the last one trains as a negative
_ORDER, _SAMPLE, _BALANCE = 1, 2, 3  # keep the kinds of random stream apart


class Request(NamedTuple):
    epoch: int  # from 0
    positions: Sequence[int]
    without: frozenset[str] = frozenset()  # frames that are set aside


class Drawn(NamedTuple):
    scene: Scene | None  # None if the frame is left out
    incidents: list[Incident]


class LoadedBatch(NamedTuple):
    request: Request
    batch: Batch | None  # None if no frame is left
    positions: list[int]  # of the frames in the batch
    incidents: list[Incident]


class Fade(NamedTuple):
    """Augmentations that end before training does."""

    names: tuple[str, ...] = ()
    from_epoch: int = 0


class FrameDataset:
    """In training each epoch has its own order, and positions past its end wrap. Otherwise position is index."""

    def __init__(self, source: Source, pipeline: Pipeline, seed: int = 0, fade: Fade | None = None) -> None:
        with on_the_host():
            pipeline.attach(source)
        self.source, self.pipeline, self.seed, self._fade = source, pipeline, seed, fade or Fade()
        rng = np.random.default_rng([seed, _BALANCE])
        self._indices = source.training_indices(rng) if pipeline.training else np.arange(len(source))

    def __len__(self) -> int:
        return len(self._indices)

    def load(self, request: Request) -> LoadedBatch:
        """Frames that are unreadable or have no voxels are left out, with an incident each."""
        return self.assemble(request, [self.draw(request, position) for position in request.positions])

    def draw(self, request: Request, position: int) -> Drawn:
        """A frame that does not fit in memory at any of several attempts is left out."""
        frames = self.frames(request._replace(positions=[position]))
        incidents: list[Incident] = []

        def attempt() -> Scene | None:
            with on_the_host():
                return self._draw(request, position, incidents)

        try:
            return Drawn(_outlasting_shortage(attempt, frames, incidents), incidents)
        except Exception as error:
            if classify(error) is not Cause.OUT_OF_MEMORY:
                raise
            action = Action.SKIP if self.pipeline.training else Action.NO_DETECTIONS
            incidents.append(Incident(Cause.OUT_OF_MEMORY, action, frames, detail=f"in loading: {describe(error)}"))
            return Drawn(None, incidents)

    def assemble(self, request: Request, drawn: Sequence[Drawn]) -> LoadedBatch:
        """`drawn` has an entry for each of the request's positions."""
        kept = [position for position, own in zip(request.positions, drawn, strict=True) if own.scene]
        scenes = [own.scene for own in drawn if own.scene]
        incidents = [incident for own in drawn for incident in own.incidents]
        if not scenes:
            return LoadedBatch(request, None, kept, incidents)
        frames = [scene.frame_id for scene in scenes]
        batch = _outlasting_shortage(lambda: collate(scenes, self.pipeline.layout.class_names), frames, incidents)
        return LoadedBatch(request, batch, kept, incidents)

    def frames(self, request: Request) -> list[str]:
        """The frames that `load` begins with."""
        return [self.source.frame_ids[self._index(request.epoch, position)] for position in request.positions]

    def _index(self, epoch: int, position: int) -> int:
        place = _order(self.seed, epoch, len(self))[position % len(self)] if self.pipeline.training else position
        return int(self._indices[place])

    def _draw(self, request: Request, position: int, incidents: list[Incident]) -> Scene | None:
        rng = np.random.default_rng([self.seed, _SAMPLE, request.epoch, position])

        def process(index: int) -> Scene | None:
            if self.source.frame_ids[index] in request.without:
                return None
            return self._process(index, rng, incidents, self._fade.names * (request.epoch >= self._fade.from_epoch))

        scene = process(self._index(request.epoch, position))
        needs_boxes = self.pipeline.training and not self.pipeline.settings.train_on_negatives
        for _ in range(MAX_DRAWS - 1 if needs_boxes else 0):
            if scene is None or len(scene.boxes):
                break
            detail = "no box of CLASS_NAMES is in the range; DATA_CONFIG.TRAIN_ON_NEGATIVES would keep the frame"
            incidents.append(Incident(Cause.NO_BOXES, Action.RESAMPLE, [scene.frame_id], detail=detail))
            scene = process(int(self._indices[rng.integers(len(self))]))
        return scene

    def _process(
        self, index: int, rng: np.random.Generator, incidents: list[Incident], faded: Sequence[str]
    ) -> Scene | None:
        frames, training = [self.source.frame_ids[index]], self.pipeline.training
        try:
            stored = self.source.points(index, rng)
        except DataError as error:
            action = Action.SET_ASIDE if training else Action.NO_DETECTIONS
            incidents.append(Incident(Cause.UNREADABLE, action, frames, detail=str(error)))
            return None
        points = finite_points(stored)
        if len(points) < len(stored):
            detail = f"{len(stored) - len(points):,} of {len(stored):,} points"
            incidents.append(Incident(Cause.NON_FINITE_POINTS, Action.REMOVE_POINTS, frames, detail=detail))
        scene = self.source.scene(index, points)
        # Tested before augmentation too, because pasted objects would hide that the scan is empty.
        if within(scene.points, self.pipeline.settings.point_cloud_range).any():
            scene = self.pipeline(scene, rng, faded)
            if scene.voxels is None or len(scene.voxels.counts):
                return scene
        detail = f"none of its {len(points):,} points is in view and in POINT_CLOUD_RANGE"
        action = Action.LEAVE_OUT if training else Action.NO_DETECTIONS
        incidents.append(Incident(Cause.NO_VOXELS, action, frames, detail=detail))
        return None


def _outlasting_shortage(attempt: Callable[[], T], frames: list[str], incidents: list[Incident]) -> T:
    """Try again while memory is short. Loading is a pure function, so that changes no result."""
    for pause in _PAUSES:
        try:
            return attempt()
        except Exception as error:
            if classify(error) is not Cause.OUT_OF_MEMORY:
                raise
            detail = f"in loading: {describe(error)}"
        incidents.append(Incident(Cause.OUT_OF_MEMORY, Action.RETRY, frames, detail=detail))
        gc.collect()
        time.sleep(pause)
    return attempt()


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, frames: int) -> Array:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(frames)
