"""Counts the deaths in each place of a run, and keeps the next process away from a place that has had too many."""

from dataclasses import dataclass, field

from pcdet.runtime.incidents import Action
from pcdet.training.diagnostics.heartbeat import Progress

# Deaths in one place, after which that place is given up.
_BATCH_DEATHS = 2  # a GPU's errors surface late, so after one death the batch at hand may be innocent
_SCORING_DEATHS = 2
_VALIDATION_DEATHS = 6  # in all of its batches, which would otherwise use up the restarts two by two
START_DEATHS = 3  # in a row, before the first step

_START = "start"  # the place of those


@dataclass
class Quarantine:
    """What has killed the process, and is avoided until the run is next started by hand.

    The fields are the keys of `quarantine.json`.

    Attributes:
        deaths: how many there were in each place, such as one rank's batch.
        training: training frames, each with the step from which it is set aside.
        evaluation: validation frames that are set aside.
        validations: the steps after which validation was given up.
        kernels: those that have killed the process in their self-check.
        unexplained_steps: where all ranks died, and none was to blame.
    """

    deaths: dict[str, int] = field(default_factory=dict)
    training: dict[str, int] = field(default_factory=dict)
    evaluation: list[str] = field(default_factory=list)
    validations: list[int] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    unexplained_steps: list[int] = field(default_factory=list)

    @property
    def cannot_start(self) -> bool:
        """Whether too many processes in a row have died before their first step."""
        return self.deaths.get(_START, 0) >= START_DEATHS

    def forget_deaths_at_start(self) -> None:
        """A process has got past the start, and only deaths in a row count there."""
        self.deaths.pop(_START, None)

    def frames_at(self, step: int) -> frozenset[str]:
        """The training frames that are set aside at this step."""
        return frozenset(frame for frame, first_step in self.training.items() if step >= first_step)

    def blame(self, progress: Progress, rank: int) -> Action:
        """Count a death against what the rank was doing, and say what follows from it."""
        if progress.step is None:
            self._count_death(_START)
            if self.cannot_start:
                return Action.STOP
            return Action.RESTART
        if progress.evaluating:
            return self._blame_validation(progress, progress.step, rank)
        if not progress.frames:  # it was between two batches
            return Action.RESTART
        deaths = self._count_death(f"{rank} {progress.step}")
        if deaths < _BATCH_DEATHS:
            return Action.RESTART
        self.training = dict.fromkeys(progress.frames, progress.step) | self.training
        return Action.SET_ASIDE

    def _blame_validation(self, progress: Progress, step: int, rank: int) -> Action:
        """Without frames, the rank was scoring."""
        validation_deaths = self._count_death(f"validation {step}")
        scoring_deaths = 0
        if not progress.frames:
            scoring_deaths = self._count_death(f"scoring {step}")
        if validation_deaths >= _VALIDATION_DEATHS or scoring_deaths >= _SCORING_DEATHS:
            self.validations.append(step)
            return Action.SKIP
        if not progress.frames:
            return Action.RESTART
        batch_deaths = self._count_death(f"{rank} {progress.frames}")
        if batch_deaths < _BATCH_DEATHS:
            return Action.RESTART
        self.evaluation += progress.frames
        return Action.SET_ASIDE

    def _count_death(self, place: str) -> int:
        """Returns how many that makes."""
        self.deaths[place] = self.deaths.get(place, 0) + 1
        return self.deaths[place]
