"""The budget for skipped data. Without one, a run can finish having learned nothing."""

from collections import Counter, deque

from pcdet.errors import TrainingStopped
from pcdet.runtime.incidents import Cause, Incident
from pcdet.training.settings import GuardSettings

WINDOW = 500  # steps over which the share is taken
_SMALLER_SCENES = (
    "raise VOXEL_SIZE in x and y, or narrow POINT_CLOUD_RANGE in x and y"  # these keep the weights' shapes
)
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
    def __init__(self, settings: GuardSettings) -> None:
        self._settings = settings
        self._shares: deque[float] = deque(maxlen=WINDOW)
        self.in_a_row = 0

    def spend(self, trained: int, skipped: int) -> str | None:
        """Count one step's frames, and say how the budget is exceeded if it is. Empty batches do not count."""
        if trained + skipped == 0:
            return None
        self._shares.append(skipped / (trained + skipped))
        self.in_a_row = 0 if trained else self.in_a_row + 1
        settings, steps = self._settings, len(self._shares)
        if self.in_a_row > settings.max_skips_in_a_row:
            return f"{self.in_a_row} steps in a row were skipped (MAX_SKIPS_IN_A_ROW is {settings.max_skips_in_a_row})"
        # A share means little at the start, so as many skips as may come in a row are always allowed.
        if skipped and (total := sum(self._shares)) > max(
            settings.max_skipped_share * steps, settings.max_skips_in_a_row
        ):
            share = f"{total / steps:.0%} of the last {steps} steps' frames"
            return f"{share} were skipped (MAX_SKIPPED_SHARE is {settings.max_skipped_share})"
        return None


def diagnose(reason: str, skips: list[Incident]) -> TooManySkips:
    """The error for a run that stops over these skips, with the advice for their commonest cause."""
    if not skips:
        return TooManySkips(f"training stopped: {reason}", fix="`pcdet check` finds empty and unreadable scans")
    causes = Counter(incident.cause for incident in skips).most_common()
    commonest = causes[0][0]
    example = next(incident for incident in reversed(skips) if incident.cause is commonest)
    tally = ", ".join(f"{cause.value} ({count})" for cause, count in causes)
    return TooManySkips(
        f"training stopped: {reason}\n  causes: {tally}\n  latest: {example}",
        fix=_ADVICE.get(commonest, "`pcdet replay` on the output folder shows the traceback"),
    )
