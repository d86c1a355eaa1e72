"""Validation during and after training, and the best checkpoint."""

import contextlib
from pathlib import Path

from pcdet.console import log
from pcdet.errors import PcdetError, TrainingStopped
from pcdet.evaluation.checkpoint_watcher import evaluated, forget_evaluated, note_evaluated
from pcdet.evaluation.evaluator import Evaluator, Feed, Found
from pcdet.io.atomic import write_bytes, write_json
from pcdet.io.checkpoints import write_checkpoint
from pcdet.runtime.incidents import Action
from pcdet.runtime.ranks import Ranks
from pcdet.training.checkpointing.checkpoint_folder import CheckpointFolder
from pcdet.training.diagnostics.heartbeat import Progress
from pcdet.training.diagnostics.incident_recorder import IncidentRecorder
from pcdet.training.diagnostics.tensorboard_logger import TensorBoardLogger
from pcdet.training.options import RunOptions

_DEFAULT_VALIDATIONS = 10  # in a run


class Validation:
    def __init__(self, evaluator: Evaluator, options: RunOptions, epochs: int, evidence: IncidentRecorder) -> None:
        self.evaluator, self._output, self._epochs = evaluator, options.output, epochs
        self._checkpoints, self._evidence = CheckpointFolder(options.output / "ckpt"), evidence
        self._record = options.output / "eval" / "eval_with_train" / f"eval_list_{evaluator.source.split}.txt"
        self._first_of_last = max(1, epochs - options.last_epochs_validated)
        interval = options.epochs_between_validations
        self._interval = -(-epochs // _DEFAULT_VALIDATIONS) if interval is None else interval

    def is_due(self, epoch: int, again: bool) -> bool:
        """After `epoch`, counted from 1. Unless `again`, not if it has been done."""
        regular = self.evaluator.source.labelled and self._interval > 0 and epoch > 0 and epoch % self._interval == 0
        return (regular or epoch >= self._first_of_last) and (again or epoch not in evaluated(self._record))

    def is_given_up(self, epoch: int, step: int) -> bool:
        """Once a validation has kept killing the process, only the last is tried. If that does too, the run stops."""
        given_up = self._evidence.quarantine.validations
        if given_up and epoch < self._epochs:
            log.warning(f"Epoch {epoch} is not validated, because validation has killed the process")
            return True
        if step in given_up:
            fix = "run it alone with `pcdet test`, or end without it with --no_validation"
            raise TrainingStopped("training is complete, but its validation keeps killing the process", fix=fix)
        return False

    def run(self, epoch: int, step: int, feed: Feed, ranks: Ranks, board: TensorBoardLogger) -> bool:
        """On every rank. Returns False if a signal has cut it short."""
        if ranks.is_main:  # the epoch counts as validated only once all its files are written, `best.pth` too
            with contextlib.suppress(PcdetError):  # a full disk, which `_score` reports
                forget_evaluated(self._record, epoch)
        found = self.evaluator.detect_all(ranks, self._evidence.record, feed)
        if found is None:
            return False
        self._evidence.set_context(Progress(step, evaluating=True, waiting=not ranks.is_main), timed=False)
        if ranks.is_main:
            metrics = {f"val/{name}": value for name, value in self._score(found, epoch).items()}
            board.add(metrics | self._evidence.counters(), step)
            board.add_pictures(self.folder(epoch), step)
            self._evidence.set_context(Progress(step, waiting=ranks.world_size > 1))
        Ranks().gather(None)  # with no limit for the others, however long the scoring takes
        return True

    def _score(self, found: Found, epoch: int) -> dict[str, float]:
        """Before the last epoch, a full disk does not end the run."""
        try:
            metrics = self.evaluator.score(found, self.folder(epoch))
            if self.evaluator.source.labelled:
                self._keep_if_best(metrics, epoch)
            self.evaluator.draw(found, self.folder(epoch) / "preview.png")
            note_evaluated(self._record, epoch)
        except PcdetError as error:
            if epoch >= self._epochs:
                raise
            self._evidence.record_failed_save(error, Action.SKIP)
            return {}
        if epoch >= self._epochs:
            write_json(self._output / "metrics.json", metrics)
            for picture in self.folder(epoch).glob("*.png"):
                write_bytes(self._output / picture.name, picture.read_bytes())
        return metrics

    def _keep_if_best(self, metrics: dict[str, float], epoch: int) -> None:
        scorer, best = self.evaluator.scorer, self._checkpoints.read_best().get("score")
        if best is not None and scorer.headline(metrics) < best:
            return
        keys = {name: f"{name}/score_threshold" for name in self.evaluator.source.class_names}
        content = {
            "epoch": epoch,
            "score": (score := scorer.headline(metrics)),
            "thresholds": {name: metrics[key] for name, key in keys.items() if key in metrics},
            "model_state": self.evaluator.model.state_dict(),
        }
        write_checkpoint(self._checkpoints.best, content | self._evidence.facts)
        log.info(f"The best so far ({scorer.headline_name} {score:.4g}) is {self._checkpoints.best}")

    def folder(self, epoch: int) -> Path:
        return self._output / "eval" / "eval_with_train" / f"epoch_{epoch}" / self.evaluator.source.split
