"""Everything that decides how a run goes on, and its form in a checkpoint."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from pcdet.training.checkpointing.checkpoint_folder import Checkpoint
from pcdet.training.checkpointing.resume import Origin, restore
from pcdet.training.guard.divergence import DivergenceWatch
from pcdet.training.guard.result import StepSummary
from pcdet.training.guard.step import GuardedStep
from pcdet.training.step_schedule import StepSchedule


@dataclass
class RunState:
    """What a checkpoint holds, as live objects. It is the same on every rank.

    Attributes:
        model: the detector in training.
        optimizer: over its parameters.
        guard: the step, which has learned budgets and levels of its own.
        schedule: turns steps into places, which is how checkpoints store them.
        facts: a checkpoint's `config`, `run` and `scan_profile` entries.
        resume_step: where a new process would go on. Skipped steps leave no trace, so they count as done only once a
            later one has trained.
        trained_steps: how many steps have committed.
        passed_over: the steps that led to a divergence, which the run leaves out on its second try.
        origin: the file that --ckpt started the run from.
        divergence: the watch over the weights and the loss.
    """

    model: nn.Module
    optimizer: torch.optim.Optimizer
    guard: GuardedStep
    schedule: StepSchedule
    facts: dict[str, Any]
    resume_step: int = 0
    trained_steps: int = 0
    passed_over: range | None = None
    origin: Origin = field(default_factory=Origin)

    def __post_init__(self) -> None:
        self.divergence = DivergenceWatch(self.schedule)

    def is_passed_over(self, step: int) -> bool:
        """Whether the step's batch is left out."""
        return self.passed_over is not None and step in self.passed_over

    def count_step(self, step: int, summary: StepSummary, has_lost_frames: bool) -> None:
        """Add a step that has run. `has_lost_frames` says that some rank could not load all of its batch."""
        has_trained = summary.loss is not None
        if has_trained or summary.skipped_frames:
            self.divergence.observe(step, summary.weight_sizes, summary.loss)
        if has_trained:
            self.trained_steps += 1
            self.resume_step = step + 1
        elif self.resume_step == step and not (summary.skipped_frames or has_lost_frames):
            self.resume_step = step + 1  # it had nothing to train on, and would have nothing the next time

    def as_checkpoint(self, step: int) -> dict[str, Any]:
        """The content of a checkpoint that goes on with `step`. Its tensors are the live ones."""
        epoch, position = self.schedule.place(step)
        passed_over = None
        if self.passed_over is not None:
            passed_over = [self.schedule.place(self.passed_over.start), self.schedule.place(self.passed_over.stop)]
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

    def load(self, checkpoint: Checkpoint) -> None:
        """Take on a checkpoint of any version, or of OpenPCDet's. The origin stays: it is the run's."""
        content = checkpoint.content
        restore(checkpoint, self.model, self.optimizer)
        self.guard.load_state_dict(content.get("guard_state", {}))
        self.divergence.load_state_dict(content.get("divergence_state", {}))

        self.resume_step = self._step_after(checkpoint)
        self.trained_steps = content.get("trained_steps", self.resume_step)
        self.passed_over = None
        if content.get("passed_over"):
            start, stop = content["passed_over"]
            self.passed_over = range(self.schedule.step_at(*start), self.schedule.step_at(*stop))
        elif "position" in content and content["model_state"].get("global_step") == 0:
            self.resume_step = 0  # version 0.1.0 saved runs in which no step had trained
            self.trained_steps = 0

    def _step_after(self, checkpoint: Checkpoint) -> int:
        step = self.schedule.step_at(*checkpoint.place)
        if "position" in checkpoint.content:
            return step
        # OpenPCDet's have no position. One from within an epoch shows that by its count of iterations.
        iterations = checkpoint.content.get("it", 0)
        if 0 < iterations - step < self.schedule.steps_per_epoch:
            return int(iterations)
        return step
