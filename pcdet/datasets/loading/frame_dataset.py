"""Samples and batches as pure functions of the seed, the epoch and the position in it.

Nothing depends on what was loaded before, or by which process. Exact resuming, the replay of a step, and results that
are the same for any number of workers all follow from that.
"""

import copy
import gc
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.random import Generator

from pcdet.datasets.loading.collation import Allocator, Frame, as_frame, join_frames
from pcdet.datasets.pipeline import Pipeline
from pcdet.datasets.scene import Scene, within
from pcdet.datasets.source import PointCounts, Source
from pcdet.errors import DataError
from pcdet.models import Batch, Detector
from pcdet.models.inputs import ModelInputs, inputs_of
from pcdet.ops.backend import on_the_host
from pcdet.runtime.faults import classify, describe
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.structures.geometry import Array

Result = TypeVar("Result")

MAX_DRAWS = 10  # for a frame with boxes; the last one trains as a negative
_PAUSES = (0.0, 0.2, 1.0)  # seconds before each new attempt, while memory is short

# Parts of the seeds, which keep the kinds of random stream apart.
_ORDER_STREAM = 1
_SAMPLE_STREAM = 2
_BALANCE_STREAM = 3


class Request(NamedTuple):
    """Names one batch."""

    epoch: int  # from 0
    positions: Sequence[int]  # in the epoch
    without: frozenset[str] = frozenset()  # the ids of frames that are set aside


class Sample(NamedTuple):
    """What one position of an epoch gave."""

    frame: Frame | None  # None if it is left out
    incidents: list[Incident]


class LoadedBatch(NamedTuple):
    """The answer to a request."""

    request: Request
    batch: Batch | None  # None if no frame is left
    positions: list[int]  # of the frames in the batch
    incidents: list[Incident]


class Fade(NamedTuple):
    """Augmentations that end before training does, so that the last epochs see realistic scenes."""

    names: tuple[str, ...] = ()
    from_epoch: int = 0

    def disabled_in(self, epoch: int) -> tuple[str, ...]:
        """The names of the augmentations that this epoch leaves out."""
        if epoch >= self.from_epoch:
            return self.names
        return ()


class FrameDataset:
    """A source's frames, each through a pipeline, addressed by epoch and position.

    In training each epoch has its own order, and positions past its end wrap around. In evaluation a position is the
    frame's index.
    """

    def __init__(self, source: Source, pipeline: Pipeline, seed: int = 0, fade: Fade | None = None) -> None:
        with on_the_host():
            pipeline.attach(source)
        self.source = source
        self.pipeline = pipeline
        self.seed = seed
        self._fade = fade or Fade()
        self._inputs = ModelInputs()
        if pipeline.training:
            self._indices = source.training_indices(np.random.default_rng([seed, _BALANCE_STREAM]))
        else:
            self._indices = np.arange(len(source))

    def __len__(self) -> int:
        return len(self._indices)

    def for_model(self, model: Detector) -> "FrameDataset":
        """The same frames, whose batches leave out the large arrays that this model does not read."""
        dataset = copy.copy(self)
        dataset._inputs = inputs_of(model)
        return dataset

    def load(self, request: Request) -> LoadedBatch:
        """Load a batch. Frames that are unreadable or have no voxels are left out, with an incident each."""
        return self.assemble(request, [self.draw(request, position) for position in request.positions])

    def draw(self, request: Request, position: int) -> Sample:
        """Load one of the request's positions. A frame that fits in memory at none of several attempts is left out."""
        frames = self.frames(request._replace(positions=[position]))
        incidents: list[Incident] = []

        def attempt() -> Frame | None:
            with on_the_host():
                scene = self._draw(request, position, incidents)
            if scene is None:
                return None
            return as_frame(scene, self.pipeline.layout.class_names, self._inputs)

        try:
            frame = _retry_while_out_of_memory(attempt, frames, incidents)
        except Exception as error:
            if classify(error) is not Cause.OUT_OF_MEMORY:
                raise
            action = self._action_for_lost_frame(Action.SKIP)
            incidents.append(Incident(Cause.OUT_OF_MEMORY, action, frames, detail=f"in loading: {describe(error)}"))
            return Sample(None, incidents)
        return Sample(frame, incidents)

    def assemble(self, request: Request, samples: Sequence[Sample], allocate: Allocator = np.empty) -> LoadedBatch:
        """Collate `samples`, which has an entry for each of the request's positions."""
        positions = []
        frames = []
        incidents = []
        for position, sample in zip(request.positions, samples, strict=True):
            incidents += sample.incidents
            if sample.frame is not None:
                positions.append(position)
                frames.append(sample.frame)
        if not frames:
            return LoadedBatch(request, None, positions, incidents)

        frame_ids = [frame["frame_id"] for frame in frames]
        batch = _retry_while_out_of_memory(lambda: join_frames(frames, allocate), frame_ids, incidents)
        return LoadedBatch(request, batch, positions, incidents)

    def frames(self, request: Request) -> list[str]:
        """The ids of the frames that `load` begins with. One without boxes may give its place to another."""
        return [self.source.frame_ids[self._index(request.epoch, position)] for position in request.positions]

    def _index(self, epoch: int, position: int) -> int:
        """The source's index for a position."""
        if not self.pipeline.training:
            return int(self._indices[position])
        order = _epoch_order(self.seed, epoch, len(self))
        return int(self._indices[order[position % len(self)]])

    def _draw(self, request: Request, position: int, incidents: list[Incident]) -> Scene | None:
        """The position's frame or, where training needs boxes and it has none, a random other one."""
        rng = np.random.default_rng([self.seed, _SAMPLE_STREAM, request.epoch, position])

        def process(index: int) -> Scene | None:
            if self.source.frame_ids[index] in request.without:
                return None
            return self._process(index, rng, incidents, self._fade.disabled_in(request.epoch))

        scene = process(self._index(request.epoch, position))
        if not self.pipeline.training or self.pipeline.settings.train_on_negatives:
            return scene
        for _ in range(MAX_DRAWS - 1):
            if scene is None or len(scene.boxes):
                break
            detail = "no box of CLASS_NAMES is in the range; DATA_CONFIG.TRAIN_ON_NEGATIVES would keep the frame"
            incidents.append(Incident(Cause.NO_BOXES, Action.RESAMPLE, [scene.frame_id], detail=detail))
            scene = process(int(self._indices[rng.integers(len(self))]))
        return scene

    def _process(self, index: int, rng: Generator, incidents: list[Incident], disabled: Sequence[str]) -> Scene | None:
        """Read one frame and run the pipeline, less the `disabled` augmentations. None comes with an incident."""
        frames = [self.source.frame_ids[index]]
        reported_counts: list[PointCounts] = []
        try:
            scene = self.source.load(index, rng, on_read=reported_counts.append)
        except DataError as error:
            action = self._action_for_lost_frame(Action.SET_ASIDE)
            incidents.append(Incident(Cause.UNREADABLE, action, frames, detail=str(error)))
            return None
        [counts] = reported_counts
        if counts.finite < counts.stored:
            detail = f"{counts.stored - counts.finite:,} of {counts.stored:,} points"
            incidents.append(Incident(Cause.NON_FINITE_POINTS, Action.REMOVE_POINTS, frames, detail=detail))

        # Tested before augmentation too, because ground-truth sampling would hide that the scan is empty.
        if within(scene.points, self.pipeline.settings.point_cloud_range).any():
            errors: list[DataError] = []
            scene = self.pipeline(scene, rng, disabled, images=self._inputs.images, on_missing_image=errors.append)
            if errors:
                detail = "\n".join(map(str, errors))
                incidents.append(Incident(Cause.UNREADABLE_IMAGE, Action.DROP_CAMERA, frames, detail=detail))
            if scene.voxels is None or len(scene.voxels.counts):
                return scene
        detail = f"none of its {counts.finite:,} points is in view and in POINT_CLOUD_RANGE"
        action = self._action_for_lost_frame(Action.LEAVE_OUT)
        incidents.append(Incident(Cause.NO_VOXELS, action, frames, detail=detail))
        return None

    def _action_for_lost_frame(self, in_training: Action) -> Action:
        """Evaluation cannot leave a frame out, so there it counts as one without detections."""
        if self.pipeline.training:
            return in_training
        return Action.NO_DETECTIONS


def _retry_while_out_of_memory(attempt: Callable[[], Result], frames: list[str], incidents: list[Incident]) -> Result:
    """Try a few times, with an incident for each failure. Loading is a pure function, so that changes no result."""
    for pause in _PAUSES:
        try:
            return attempt()
        except Exception as error:
            if classify(error) is not Cause.OUT_OF_MEMORY:
                raise
            detail = f"in loading: {describe(error)}"
        # Outside the handler, whose traceback holds the arrays of the failed attempt.
        incidents.append(Incident(Cause.OUT_OF_MEMORY, Action.RETRY, frames, detail=detail))
        gc.collect()
        time.sleep(pause)
    return attempt()


@lru_cache(maxsize=2)  # loading ahead reaches into the next epoch
def _epoch_order(seed: int, epoch: int, frames: int) -> Array:
    return np.random.default_rng([seed, _ORDER_STREAM, epoch]).permutation(frames)
