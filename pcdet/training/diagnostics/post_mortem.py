"""Works out from the ranks' last notes how a process died, and what the next one must do to get past that."""

from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.diagnostics.heartbeat import Progress, ReservedFile, note_file, read_notes, stack_file

# Deaths in one place, after which that place is given up.
_BATCH_DEATHS = 2  # a GPU's errors surface late, so after one death the batch at hand may be innocent
_SCORING_DEATHS = 2
_VALIDATION_DEATHS = 6  # in all of its batches, which would otherwise use up the restarts two by two
START_DEATHS = 3  # in a row, before the first step
_LONGEST_STACK = 4000  # characters


@dataclass
class Quarantine:
    """What has killed the process, and is avoided until the run is next started by hand."""

    deaths: dict[str, int] = field(default_factory=dict)  # by place
    training: dict[str, int] = field(default_factory=dict)  # frame -> the step from which it is set aside
    evaluation: list[str] = field(default_factory=list)  # frames
    validations: list[int] = field(default_factory=list)  # the steps after which they were given up
    kernels: list[str] = field(default_factory=list)
    unexplained_steps: list[int] = field(default_factory=list)  # where all ranks died, and none was to blame

    @property
    def cannot_start(self) -> bool:
        return self.deaths.get("start", 0) >= START_DEATHS

    def frames_at(self, step: int) -> frozenset[str]:
        return frozenset(frame for frame, start in self.training.items() if step >= start)

    def blame(self, note: Progress, rank: int) -> Action:
        """Count a death against what the rank was doing, and say what follows from it."""
        if note.step is None:
            return Action.STOP if self._count("start") >= START_DEATHS else Action.RESTART
        if note.evaluating:
            return self._blame_validation(note, rank)
        if note.frames and self._count(f"{rank} {note.step}") >= _BATCH_DEATHS:
            self.training = dict.fromkeys(note.frames, note.step or 0) | self.training
            return Action.SET_ASIDE
        return Action.RESTART

    def _blame_validation(self, note: Progress, rank: int) -> Action:
        is_hopeless = self._count(f"validation {note.step}") >= _VALIDATION_DEATHS
        if not note.frames:
            is_hopeless |= self._count(f"scoring {note.step}") >= _SCORING_DEATHS
        if is_hopeless:
            self.validations.append(note.step or 0)
            return Action.SKIP
        if note.frames and self._count(f"{rank} {note.frames}") >= _BATCH_DEATHS:
            self.evaluation += note.frames
            return Action.SET_ASIDE
        return Action.RESTART

    def _count(self, place: str) -> int:
        self.deaths[place] = self.deaths.get(place, 0) + 1
        return self.deaths[place]


def post_mortem(folder: Path, restarted: bool, incidents: IncidentLog) -> Quarantine:
    """Record how the last process ended, unless that was in good order.

    Its work is blamed only if a supervisor has `restarted` the run. Otherwise the whole job was ended from outside.
    """
    notes = read_notes(folder)
    dead = _dead_ranks(notes, restarted)
    with closing(ReservedFile(folder / "quarantine.json")) as record:
        earlier = Quarantine(**record.read_json())
        quarantine = earlier if restarted else Quarantine()
        if dead or not notes:  # or a run without a supervisor would meet two bad kernels in turn for ever
            quarantine.kernels = earlier.kernels
        culprits = _culprits(dead, quarantine)
        if all(note.step is not None for note in culprits.values()):
            quarantine.deaths.pop("start", None)
        for rank, note in culprits.items():
            stack = stack_file(folder, rank).read()[:_LONGEST_STACK]
            incident = _judge(note, rank, stack, quarantine, restarted)
            place = {"step": note.step, "epoch": note.epoch, "positions": list(note.positions), "rank": rank}
            incidents.record(incident, **place, evaluating=note.evaluating, stack=stack)
        record.write_json(asdict(quarantine))
    for rank in notes:
        with closing(note_file(folder, rank)) as file:
            file.write_json({})
    return quarantine


def _dead_ranks(notes: dict[int, Progress], restarted: bool) -> dict[int, Progress]:
    """Those whose end was neither orderly nor the result of another rank's orderly end."""
    if restarted and not notes:
        return {0: Progress()}
    orderly = [note for note in notes.values() if note.signed_off]
    dead = {rank: note for rank, note in notes.items() if not note.signed_off}
    if orderly:
        dead = {rank: note for rank, note in dead.items() if not note.waiting}
    if restarted:
        return dead
    if any(note.fatal_error for note in orderly):  # the launcher ended the others
        return {}
    # Before the first step a signal ends the process at once, and nothing is lost.
    return {rank: note for rank, note in dead.items() if note.step is not None or note.fatal_error}


def _culprits(dead: dict[int, Progress], quarantine: Quarantine) -> dict[int, Progress]:
    """The others died of these. If no rank stands out, the first stands for all, without its frames."""
    busy = {rank: note for rank, note in dead.items() if not note.waiting}
    silent = {rank: note for rank, note in dead.items() if not note.lost_contact}
    if starting := [rank for rank, note in busy.items() if note.step is None]:  # a signal ends those too
        return {starting[0]: busy[starting[0]]}
    if busy or not dead:
        return busy
    if 0 < len(silent) < len(dead):
        return silent
    rank, note = next(iter(dead.items()))
    if note.step is not None:
        quarantine.unexplained_steps.append(note.step)
    return {rank: Progress(note.step, note.epoch, waiting=True, fatal_error=note.fatal_error)}


def _judge(note: Progress, rank: int, stack: str, quarantine: Quarantine, restarted: bool) -> Incident:
    has_hung = stack.startswith("Timeout")
    evidence = note.fatal_error or stack.partition("\n")[0]
    if has_hung and note.waiting:
        detail = f"rank {rank} heard nothing from the others within twice HANG_TIMEOUT"
    elif has_hung:
        detail = f"rank {rank} made no progress within HANG_TIMEOUT"
    else:
        detail = evidence or f"rank {rank} was killed, perhaps by the kernel for lack of memory"
    cause = Cause.HANG if has_hung else Cause.PROCESS_DEATH

    if note.kernel and (restarted or evidence):
        quarantine.kernels.append(note.kernel)
        return Incident(cause, Action.FALL_BACK, detail=f"the kernel {note.kernel} is left out from now on: {detail}")
    if note.preparing:
        detail = f"while preparing the data: {detail}"
    elif note.evaluating:
        detail = f"while validating: {detail}"
    action = quarantine.blame(note, rank) if restarted else Action.RESTART
    return Incident(cause, action, note.frames, note.voxels, detail)
