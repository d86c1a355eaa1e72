"""Which samples each rank takes at each step."""

from dataclasses import dataclass

from pcdet.datasets.loading.frame_dataset import Request

Place = tuple[int, int]  # epochs completed, and frames taken in the next


@dataclass(frozen=True)
class StepSchedule:
    """Steps count from 0 across epochs. An epoch is padded to give every rank equally many frames."""

    count: int
    frames: int
    batch_size: int  # for each rank
    ranks: int = 1

    @property
    def _frames_per_step(self) -> int:
        return self.batch_size * self.ranks

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.frames // self._frames_per_step)

    @property
    def steps(self) -> int:
        return self.count * self.steps_per_epoch

    def place(self, step: int) -> Place:
        """Before `step`."""
        epoch, within = divmod(step, self.steps_per_epoch)
        return epoch, within * self._frames_per_step

    def step_at(self, epoch: int, position: int) -> int:
        """The inverse of `place`. After a change of batch size it repeats a few frames rather than skip any."""
        return epoch * self.steps_per_epoch + min(position // self._frames_per_step, self.steps_per_epoch)

    def request(self, step: int, rank: int, without: frozenset[str] = frozenset()) -> Request:
        epoch, start = self.place(step)
        padded = -(-self.frames // self.ranks) * self.ranks
        return Request(epoch, range(start + rank, min(start + self._frames_per_step, padded), self.ranks), without)
