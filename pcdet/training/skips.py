"""The budget for skipped data. Without one, a run can finish having learned nothing."""

from collections import Counter, deque

from pcdet.errors import TrainingStopped
from pcdet.runtime.incidents import Cause, Incident
from pcdet.training.settings import GuardSettings

WINDOW = 500  # steps over which the share is taken
_ADVICE = {
    Cause.NON_FINITE: "find the module with `pcdet replay`; then lower LR, or look for extreme values in those frames",
    Cause.OUT_OF_MEMORY: "free the device, or use larger voxels, a smaller range or --use_amp",
    Cause.SIZE_LIMIT: "use larger voxels or a lower MAX_NUMBER_OF_VOXELS",
}


class SkipBudget:
    def __init__(self, settings: GuardSettings) -> None:
        self._settings = settings
        self._shares: deque[float] = deque(maxlen=WINDOW)
        self._in_a_row = 0

    def spend(self, trained: int, skipped: int) -> str | None:
        """Count one step's frames, and say how the budget is exceeded if it is. Empty batches do not count."""
        if trained + skipped == 0:
            return None
        self._shares.append(skipped / (trained + skipped))
        self._in_a_row = 0 if trained else self._in_a_row + 1
        settings, steps = self._settings, len(self._shares)
        if self._in_a_row > settings.max_skips_in_a_row:
            return f"{self._in_a_row} steps in a row were skipped (MAX_SKIPS_IN_A_ROW is {settings.max_skips_in_a_row})"
        # A share means little at the start, so as many skips as may come in a row are always allowed.
        if skipped and (total := sum(self._shares)) > max(
            settings.max_skipped_share * steps, settings.max_skips_in_a_row
        ):
            share = f"{total / steps:.0%} of the last {steps} steps' frames"
            return f"{share} were skipped (MAX_SKIPPED_SHARE is {settings.max_skipped_share})"
        return None


def diagnose(exceeded: str, skips: list[Incident]) -> TrainingStopped:
    causes = Counter(incident.cause for incident in skips).most_common()
    commonest = causes[0][0]
    example = next(incident for incident in reversed(skips) if incident.cause is commonest)
    tally = ", ".join(f"{cause.value} ({count})" for cause, count in causes)
    return TrainingStopped(
        f"training stopped: {exceeded}\n  causes: {tally}\n  latest: {example}",
        fix=_ADVICE.get(commonest, "see the traceback with `pcdet replay`"),
    )
