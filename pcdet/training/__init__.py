"""Training: the guarded step, and the loop around it."""

from pcdet.errors import TrainingStopped
from pcdet.runtime.faults import RestartNeeded
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.guard.step import GuardedStep, StepResult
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
