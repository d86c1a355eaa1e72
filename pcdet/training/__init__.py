"""Training: the guarded step, and the loop around it.

To follow `pcdet train`, read `launch.py`, then `trainer.py`, then `guard/step.py`. The names below are for a loop of
your own.
"""

from pcdet.errors import TrainingStopped
from pcdet.runtime.faults import RestartNeeded
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.guard.result import StepResult
from pcdet.training.guard.step import GuardedStep
from pcdet.training.settings import GuardSettings

__all__ = [
    "Action",
    "Cause",
    "GuardSettings",
    "GuardedStep",
    "Incident",
    "RestartNeeded",
    "StepResult",
    "TrainingStopped",
]
