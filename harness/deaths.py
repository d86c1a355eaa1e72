"""A plugin for trouble outside the step, by environment variables.

DIE_IN_PREPARATION kills the process as it opens the data. STALL_AT_READ=N makes the Nth training sample hang for ever,
in whichever process draws it, and leaves the file `stalled` in FAULT_FOLDER.
"""

import os
import signal
from pathlib import Path

from pcdet.datasets.loading.frame_dataset import FrameDataset
from pcdet.experiment import Experiment


class StallingDataset(FrameDataset):
    """A subclass, so that it travels to the loader's workers."""

    draws = 0

    def draw(self, request, position):
        self.draws += 1
        if self.draws == int(os.environ["STALL_AT_READ"]):
            (Path(os.environ["FAULT_FOLDER"]) / "stalled").touch()
            os.read(os.pipe()[0], 1)  # as on a mount that does not answer
        return super().draw(request, position)


if "STALL_AT_READ" in os.environ:
    import pcdet.experiment

    pcdet.experiment.FrameDataset = StallingDataset
if "DIE_IN_PREPARATION" in os.environ:
    Experiment.source = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
