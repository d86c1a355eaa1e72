"""Validation during and after training, and the best checkpoint."""

import contextlib
import math
from pathlib import Path

from pcdet.console import log
from pcdet.errors import PcdetError, TrainingStopped
from pcdet.evaluation.checkpoint_watcher import evaluated, forget_evaluated, note_evaluated
from pcdet.evaluation.evaluator import Evaluator, Feed, SplitDetections
from pcdet.evaluation.report.page import REPORT_NAME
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


class Validator:
    """Decides which epochs are validated, validates them, and keeps `best.pth`. Epochs count from 1 here.

    Args:
        evaluator: of the model in training, on the validation split.
        options: say how often to validate, and where the files go.
        epochs: in the whole run.
        recorder: takes the incidents, and knows which validations have killed the process.
    """

    def __init__(self, evaluator: Evaluator, options: RunOptions, epochs: int, recorder: IncidentRecorder) -> None:
        self._evaluator = evaluator
        self._output = options.output
        self._epochs = epochs
        self._recorder = recorder
        self._checkpoints = CheckpointFolder(options.output / "ckpt")
        self._results = options.output / "eval" / "eval_with_train"
        self._done_list = self._results / f"eval_list_{evaluator.source.split}.txt"
        self._always_from_epoch = max(1, epochs - options.last_epochs_validated)
        self._interval = math.ceil(epochs / _DEFAULT_VALIDATIONS)
        if options.epochs_between_validations is not None:
            self._interval = options.epochs_between_validations

    def is_due(self, epoch: int, even_if_done: bool) -> bool:
        """Whether to validate after `epoch`."""
        if epoch < self._always_from_epoch and not self._is_regular(epoch):
            return False
        return even_if_done or epoch not in evaluated(self._done_list)

    def _is_regular(self, epoch: int) -> bool:
        """Without labels there is no curve to follow, so only the last epochs are validated."""
        if not self._evaluator.source.labelled or self._interval == 0:
            return False
        return epoch > 0 and epoch % self._interval == 0

    def is_given_up(self, epoch: int, step: int) -> bool:
        """Once a validation has kept killing the process, only the last is tried.

        Raises:
            TrainingStopped: if that one has kept killing it too.
        """
        given_up_steps = self._recorder.quarantine.validations
        if given_up_steps and epoch < self._epochs:
            log.warning(f"Epoch {epoch} is not validated, because validation has killed the process")
            return True
        if step in given_up_steps:
            fix = "run it alone with `pcdet test`, or end without it with --no_validation"
            raise TrainingStopped("training is complete, but its validation keeps killing the process", fix=fix)
        return False

    def run(self, epoch: int, step: int, feed: Feed, ranks: Ranks, tensorboard: TensorBoardLogger) -> bool:
        """Detect on every rank, and score on the main one. Returns False if a signal has cut it short."""
        if ranks.is_main:  # the epoch counts as validated only once all its files are written, `best.pth` too
            with contextlib.suppress(PcdetError):  # a full disk, which `_score` reports
                forget_evaluated(self._done_list, epoch)
        detections = self._evaluator.detect_all(ranks, self._recorder.record, feed)
        if detections is None:
            return False

        self._recorder.set_context(Progress(step, evaluating=True, waiting=not ranks.is_main), timed=False)
        if ranks.is_main:
            metrics = self._score(detections, epoch)
            scalars = {f"val/{name}": value for name, value in metrics.items()}
            is_scored = bool(metrics) and self._evaluator.source.labelled
            if is_scored:
                scalars[f"val/{self._evaluator.scorer.headline_name}"] = self._evaluator.scorer.headline(metrics)
            tensorboard.add(scalars | self._recorder.counters(), step)
            tensorboard.add_pictures(self._folder(epoch), step)
            if is_scored:
                tensorboard.flush()
                self._report(detections, epoch)
            self._recorder.set_context(Progress(step, waiting=ranks.world_size > 1))
        Ranks().barrier()  # not on `ranks`, which would set the others a time limit however long the scoring takes
        return True

    def _score(self, detections: SplitDetections, epoch: int) -> dict[str, float]:
        """Write the epoch's results, and return its metrics. Before the last epoch, a full disk ends nothing."""
        is_last = epoch >= self._epochs
        folder = self._folder(epoch)
        try:
            metrics = self._evaluator.score(detections, folder)
            if self._evaluator.source.labelled:
                self._keep_if_best(metrics, epoch)
            self._evaluator.draw(detections, folder / "preview.png")
            note_evaluated(self._done_list, epoch)
        except PcdetError as error:
            if is_last:
                raise
            self._recorder.record_failed_save(error, Action.SKIP)
            return {}
        if is_last:  # the run's own results
            write_json(self._output / "metrics.json", metrics)
            for picture in folder.glob("*.png"):
                write_bytes(self._output / picture.name, picture.read_bytes())
        return metrics

    def _report(self, detections: SplitDetections, epoch: int) -> None:
        """The latest report is also at the top of the run's folder. A run does not stop for want of one."""
        path = self._folder(epoch) / REPORT_NAME
        try:
            self._evaluator.report(detections, path, self._evaluator.training_curves(self._output / "tensorboard"))
            write_bytes(self._output / REPORT_NAME, path.read_bytes())
        except PcdetError as error:
            self._recorder.record_failed_save(error, Action.SKIP)

    def _keep_if_best(self, metrics: dict[str, float], epoch: int) -> None:
        scorer = self._evaluator.scorer
        score = scorer.headline(metrics)
        best_score = self._checkpoints.read_best().get("score")
        if best_score is not None and score < best_score:
            return
        content = {
            "epoch": epoch,
            "score": score,
            "thresholds": self._score_thresholds(metrics),
            "model_state": self._evaluator.model.state_dict(),
        }
        write_checkpoint(self._checkpoints.best, content | self._recorder.facts)
        log.info(f"The best so far ({scorer.headline_name} {score:.4g}) is {self._checkpoints.best}")

    def _score_thresholds(self, metrics: dict[str, float]) -> dict[str, float]:
        """For each class, the score threshold that prediction will use, if the metric finds one."""
        thresholds = {}
        for name in self._evaluator.source.class_names:
            key = f"{name}/score_threshold"
            if key in metrics:
                thresholds[name] = metrics[key]
        return thresholds

    def _folder(self, epoch: int) -> Path:
        return self._results / f"epoch_{epoch}" / self._evaluator.source.split
