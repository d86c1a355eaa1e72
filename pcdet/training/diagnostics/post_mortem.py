"""Works out from the ranks' last heartbeats how a process died, and what the next one must do to get past that."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.diagnostics.heartbeat import Progress, progress_file, read_progress, stack_file
from pcdet.training.diagnostics.quarantine import Quarantine
from pcdet.training.diagnostics.reserved_file import ReservedFile

_LONGEST_STACK = 4000  # characters

ProgressByRank = dict[int, Progress]


def post_mortem(folder: Path, restarted: bool, incidents: IncidentLog) -> Quarantine:
    """Record how the last process ended, unless that was in good order. Each heartbeat is read once.

    Args:
        folder: the run's state folder.
        restarted: whether a supervisor has restarted the run. Only then is the dead process's work blamed: otherwise
            the whole job was ended from outside.
        incidents: gets a line for each rank that is to blame.

    Returns:
        What the new process must avoid.
    """
    heartbeats = read_progress(folder)
    dead = _dead_ranks(heartbeats, restarted)
    with closing(ReservedFile(folder / "quarantine.json")) as quarantine_file:
        earlier = Quarantine(**quarantine_file.read_json())
        quarantine = Quarantine()
        if restarted:
            quarantine = earlier
        elif dead or not heartbeats:  # or a run without a supervisor would meet two bad kernels in turn for ever
            quarantine.kernels = earlier.kernels

        culprits = _culprits(dead, quarantine)
        if all(progress.step is not None for progress in culprits.values()):
            quarantine.forget_deaths_at_start()
        for rank, progress in culprits.items():
            stack = stack_file(folder, rank).read()[:_LONGEST_STACK]
            incidents.record(
                _judge(progress, rank, stack, quarantine, restarted),
                step=progress.step,
                epoch=progress.epoch,
                positions=list(progress.positions),
                rank=rank,
                evaluating=progress.evaluating,
                stack=stack,
            )
        quarantine_file.write_json(asdict(quarantine))

    for rank in heartbeats:
        with closing(progress_file(folder, rank)) as file:
            file.write_json({})
    return quarantine


def _dead_ranks(heartbeats: ProgressByRank, restarted: bool) -> ProgressByRank:
    """Those whose end was neither orderly nor the result of another rank's orderly end."""
    if restarted and not heartbeats:  # it died before it could leave one
        return {0: Progress()}
    orderly = [progress for progress in heartbeats.values() if progress.signed_off]
    dead = {rank: progress for rank, progress in heartbeats.items() if not progress.signed_off}
    if orderly:
        dead = {rank: progress for rank, progress in dead.items() if not progress.waiting}
    if restarted:
        return dead
    if any(progress.fatal_error for progress in orderly):  # the launcher ended the others
        return {}
    # Before the first step a signal ends the process at once, and nothing is lost.
    return {rank: progress for rank, progress in dead.items() if progress.step is not None or progress.fatal_error}


def _culprits(dead: ProgressByRank, quarantine: Quarantine) -> ProgressByRank:
    """The ranks that the others died of. If none stands out, the first stands for all, without its frames."""
    if not dead:
        return {}
    busy = {rank: progress for rank, progress in dead.items() if not progress.waiting}
    for rank, progress in busy.items():
        if progress.step is None:  # the launcher's signal ends other starting ranks at once, so this counts once
            return {rank: progress}
    if busy:
        return busy

    # All were waiting. One that was killed had no time to say that it lost the others.
    silent = {rank: progress for rank, progress in dead.items() if not progress.lost_contact}
    if 0 < len(silent) < len(dead):
        return silent

    first_rank = min(dead)
    first = dead[first_rank]
    if first.step is not None:
        quarantine.unexplained_steps.append(first.step)
    return {first_rank: Progress(first.step, first.epoch, waiting=True, fatal_error=first.fatal_error)}


def _judge(progress: Progress, rank: int, stack: str, quarantine: Quarantine, restarted: bool) -> Incident:
    """One culprit's incident. What it was doing goes into `quarantine`, if that is to blame."""
    known_error = progress.fatal_error or stack.partition("\n")[0]
    if stack.startswith("Timeout"):  # as the watchdog begins its stacks
        cause = Cause.HANG
        detail = _describe_hang(progress, rank)
    else:
        cause = Cause.PROCESS_DEATH
        detail = known_error or f"rank {rank} was killed, perhaps by the kernel for lack of memory"

    if progress.kernel and (restarted or known_error):
        quarantine.kernels.append(progress.kernel)
        detail = f"the kernel {progress.kernel} is left out from now on: {detail}"
        return Incident(cause, Action.FALL_BACK, detail=detail)

    if progress.preparing:
        detail = f"while preparing the data: {detail}"
    elif progress.evaluating:
        detail = f"while validating: {detail}"
    action = Action.RESTART
    if restarted:
        action = quarantine.blame(progress, rank)
    return Incident(cause, action, progress.frames, progress.voxels, detail)


def _describe_hang(progress: Progress, rank: int) -> str:
    if progress.waiting:
        return f"rank {rank} heard nothing from the others within twice HANG_TIMEOUT"
    return f"rank {rank} made no progress within HANG_TIMEOUT"
