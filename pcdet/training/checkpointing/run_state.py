"""Everything that decides how a run goes on, and its form in a checkpoint."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from pcdet.training.checkpointing.checkpoint_folder import Saved
from pcdet.training.checkpointing.resume import Origin, restore
from pcdet.training.guard.divergence import DivergenceWatch
from pcdet.training.guard.step import GuardedStep, Readings
from pcdet.training.step_schedule import StepSchedule


@dataclass
class RunState:
    """It is the same on every rank."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    guard: GuardedStep
    epochs: StepSchedule
    facts: dict[str, Any]  # a checkpoint's `config`, `run` and `scan_profile` entries

    # Skipped steps leave no trace, so they count as done only once a later one has trained.
    resume_step: int = 0
    trained_steps: int = 0
    passed_over: range | None = None  # the steps that led to a divergence
    origin: Origin = field(default_factory=Origin)

    def __post_init__(self) -> None:
        self.divergence = DivergenceWatch(self.epochs)

    def count_step(self, step: int, readings: Readings, lost_frames: bool) -> None:
        """Take note of a step that has run. `lost_frames` says that some rank could not load all of its batch."""
        has_trained = readings.loss is not None
        if has_trained or readings.skipped_frames:
            self.divergence.observe(step, readings.weight_sizes, readings.loss)
        if has_trained:
            self.trained_steps += 1
        had_nothing_to_train = not (has_trained or readings.skipped_frames or lost_frames)
        if has_trained or (had_nothing_to_train and self.resume_step == step):
            self.resume_step = step + 1

    def as_checkpoint(self, step: int) -> dict[str, Any]:
        """The content of a checkpoint that goes on with `step`. Its tensors are the live ones."""
        epoch, position = self.epochs.place(step)
        passed_over = None
        if self.passed_over is not None:
            passed_over = [self.epochs.place(self.passed_over.start), self.epochs.place(self.passed_over.stop)]
        return {
            "epoch": epoch,
            "position": position,
            "it": step,
            "model_state": self.model.state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "guard_state": self.guard.state_dict(),
            "trained_steps": self.trained_steps,
            "passed_over": passed_over,
            "divergence_state": self.divergence.state_dict(),
            "branched_from": self.origin.path,
            "branched_from_sha256": self.origin.sha256,
            **self.facts,
        }

    def load(self, saved: Saved) -> None:
        """All but the origin, which is the run's and not the checkpoint's."""
        content = saved.content
        restore(saved, self.model, self.optimizer)
        self.guard.load_state_dict(content.get("guard_state", {}))
        self.divergence.load_state_dict(content.get("divergence_state", {}))

        self.resume_step = self.epochs.step_at(*saved.place)
        if "position" not in content and 0 < content.get("it", 0) - self.resume_step < self.epochs.steps_per_epoch:
            self.resume_step = int(content["it"])  # OpenPCDet's, from within an epoch
        self.trained_steps = content.get("trained_steps", self.resume_step)
        self.passed_over = None
        if content.get("passed_over"):
            first, end = content["passed_over"]
            self.passed_over = range(self.epochs.step_at(*first), self.epochs.step_at(*end))
        if "position" in content and content["model_state"].get("global_step") == 0 and self.passed_over is None:
            self.resume_step = 0  # version 0.1.0 saved runs in which no step had trained
            self.trained_steps = 0
