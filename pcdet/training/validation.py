"""Validation during and after training, and the best checkpoint."""

from pathlib import Path

from pcdet.console import log
from pcdet.errors import PcdetError
from pcdet.inference.evaluator import Evaluator, Found
from pcdet.io.atomic import write_json
from pcdet.io.checkpoints import write_checkpoint
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.checkpoint_folder import CheckpointFolder
from pcdet.training.evidence import Evidence
from pcdet.training.options import RunOptions

_DEFAULT_VALIDATIONS = 10  # in a run


class Validation:
    def __init__(self, evaluator: Evaluator, options: RunOptions, epochs: int, evidence: Evidence) -> None:
        self.evaluator, self._output, self._epochs = evaluator, options.output, epochs
        self._checkpoints, self._evidence = CheckpointFolder(options.output / "ckpt"), evidence
        interval = options.epochs_between_validations
        self._interval = -(-epochs // _DEFAULT_VALIDATIONS) if interval is None else interval

    def is_due(self, epoch: int, again: bool) -> bool:
        """After `epoch`, counted from 1. Unless `again`, not if it has been done."""
        regular = self.evaluator.source.labelled and self._interval > 0 and epoch > 0 and epoch % self._interval == 0
        return (regular or epoch >= self._epochs) and (again or not (self._folder(epoch) / "metrics.json").exists())

    def score(self, found: Found, epoch: int) -> dict[str, float]:
        """Before the last epoch, a full disk does not end the run."""
        try:
            metrics = self.evaluator.score(found, self._folder(epoch))
            if self.evaluator.source.labelled:
                self._keep_if_best(self.evaluator.headline(metrics), epoch)
        except PcdetError as error:
            if epoch >= self._epochs:
                raise
            self._evidence.record(Incident(Cause.FAILED_SAVE, Action.SKIP, detail=f"{error.path}: {error.problem}"))
            return {}
        if epoch >= self._epochs:
            write_json(self._output / "metrics.json", metrics)
            self.evaluator.draw(found, self._output / "preview.png")
        return metrics

    def _keep_if_best(self, score: float, epoch: int) -> None:
        best = self._checkpoints.best_score()
        if best is None or score >= best:
            weights = self.evaluator.model.state_dict()
            write_checkpoint(
                self._checkpoints.best, {"epoch": epoch, "score": score, "model_state": weights, **self._evidence.facts}
            )
            log.info(f"The best so far, with a mean moderate 3D AP of {score:.2f}, is {self._checkpoints.best}")

    def _folder(self, epoch: int) -> Path:
        return self._output / "eval" / "eval_with_train" / f"epoch_{epoch}" / self.evaluator.source.split
