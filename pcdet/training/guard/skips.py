"""The budget for skipped data. Without one, a run can finish having learned nothing."""

from collections import Counter, deque

from pcdet.errors import TrainingStopped
from pcdet.runtime.incidents import Cause, Incident
from pcdet.training.settings import GuardSettings

_WINDOW = 500  # steps over which the share is taken
# These keep the weights' shapes, so the run can go on from its checkpoint.
_SMALLER_SCENES = "raise VOXEL_SIZE in x and y, or narrow POINT_CLOUD_RANGE in x and y, or lower any NUM_POINTS"
_ADVICE = {
    Cause.NON_FINITE: "`pcdet replay` on the output folder names the module, and `pcdet check` any extreme values",
    Cause.SPIKE: (
        "`pcdet check` names frames with extreme values; correct them. "
        "If they are right as they are, set OPTIMIZATION.GUARD.SPIKE_FACTOR to null"
    ),
    Cause.OUT_OF_MEMORY: f"free the device, or add --use_amp, or {_SMALLER_SCENES}",
    Cause.SIZE_LIMIT: f"lower MAX_NUMBER_OF_VOXELS, or {_SMALLER_SCENES}",
    Cause.OTHER_RANK: "drop --sync_bn, with which one rank's empty batch costs all of them the step",
}


class TooManySkips(TrainingStopped):
    """The skips are too many for the run to be worth going on with."""


class SkipBudget:
    """Counts skipped frames against `MAX_SKIPS_IN_A_ROW` and `MAX_SKIPPED_SHARE`. All ranks count alike.

    Attributes:
        in_a_row: how many of the latest steps have trained nothing.
        recent_skips: this rank's incidents that skipped frames, for a diagnosis.
    """

    def __init__(self, settings: GuardSettings) -> None:
        self._settings = settings
        self._skipped_shares: deque[float] = deque(maxlen=_WINDOW)  # of each step's frames
        self.in_a_row = 0
        self.recent_skips: deque[Incident] = deque(maxlen=_WINDOW)

    def spend(self, trained_frames: int, skipped_frames: int) -> str | None:
        """Count one step's frames, and say how the budget is exceeded if it is. Empty batches do not count."""
        frames = trained_frames + skipped_frames
        if frames == 0:
            return None
        self._skipped_shares.append(skipped_frames / frames)
        if trained_frames:
            self.in_a_row = 0
        else:
            self.in_a_row += 1
        if not skipped_frames:
            return None
        return self._overrun()

    def _overrun(self) -> str | None:
        max_in_a_row = self._settings.max_skips_in_a_row
        if self.in_a_row > max_in_a_row:
            return f"{self.in_a_row} steps in a row were skipped (MAX_SKIPS_IN_A_ROW is {max_in_a_row})"

        max_share = self._settings.max_skipped_share
        steps = len(self._skipped_shares)
        skipped_steps = sum(self._skipped_shares)
        # A share means little at the start, so as many skips as may come in a row are always allowed.
        if skipped_steps > max(max_share * steps, max_in_a_row):
            share = f"{skipped_steps / steps:.0%} of the last {steps} steps' frames"
            return f"{share} were skipped (MAX_SKIPPED_SHARE is {max_share})"
        return None


def diagnose(reason: str, skips: list[Incident]) -> TooManySkips:
    """The error for a run that stops over these skips, with the advice for their commonest cause."""
    if not skips:
        return TooManySkips(f"training stopped: {reason}", fix="`pcdet check` finds empty and unreadable scans")
    counts = Counter(incident.cause for incident in skips).most_common()
    commonest, _ = counts[0]
    examples = [incident for incident in skips if incident.cause is commonest]
    tally = ", ".join(f"{cause.value} ({count})" for cause, count in counts)
    return TooManySkips(
        f"training stopped: {reason}\n  causes: {tally}\n  latest: {examples[-1]}",
        fix=_ADVICE.get(commonest, "`pcdet replay` on the output folder shows the traceback"),
    )
