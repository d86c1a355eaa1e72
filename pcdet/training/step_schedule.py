"""Which samples each rank takes at each step."""

import math
from dataclasses import dataclass

from pcdet.datasets.loading.frame_dataset import Request

# How far a run has come, whatever its batch size: the epochs completed, and the frames taken in the next.
Place = tuple[int, int]


@dataclass(frozen=True)
class StepSchedule:
    """Maps steps, which count from 0 across epochs, to positions in each epoch's order of frames.

    The ranks take the positions in turn. An epoch is padded to give every rank equally many frames.

    Attributes:
        epochs: in the whole run.
        frames: in one epoch.
        batch_size: the frames that each rank takes in a step.
        world_size: how many ranks there are.
    """

    epochs: int
    frames: int
    batch_size: int
    world_size: int = 1

    @property
    def frames_per_step(self) -> int:
        """Over all ranks. An epoch's last step may have fewer."""
        return self.batch_size * self.world_size

    @property
    def steps_per_epoch(self) -> int:
        """With a last step for any frames that are left over."""
        return math.ceil(self.frames / self.frames_per_step)

    @property
    def total_steps(self) -> int:
        """In the whole run."""
        return self.epochs * self.steps_per_epoch

    def place(self, step: int) -> Place:
        """How far the run has come before `step`."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        return epoch, step_in_epoch * self.frames_per_step

    def step_at(self, epoch: int, position: int) -> int:
        """The inverse of `place`. After a change of batch size it repeats a few frames rather than skip any."""
        step_in_epoch = min(position // self.frames_per_step, self.steps_per_epoch)
        return epoch * self.steps_per_epoch + step_in_epoch

    def request(self, step: int, rank: int, without: frozenset[str] = frozenset()) -> Request:
        """What `rank` asks the loader for at `step`. `without` names frames that are set aside."""
        epoch, start = self.place(step)
        padded_frames = math.ceil(self.frames / self.world_size) * self.world_size
        stop = min(start + self.frames_per_step, padded_frames)
        return Request(epoch, range(start + rank, stop, self.world_size), without)
