"""Evaluates saved checkpoints on the test frames: one of them, or all that a training run writes."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import torch

from pcdet.checks.preflight import check_scans
from pcdet.config.settings import parse_settings
from pcdet.console import log, log_to_file
from pcdet.errors import DataError, PcdetError, raise_together
from pcdet.evaluation.checkpoint_watcher import unevaluated
from pcdet.evaluation.evaluator import Evaluator
from pcdet.evaluation.report.page import REPORT_NAME
from pcdet.experiment import Experiment
from pcdet.inference.exported import ExportedDetector, is_exported, read_model_file
from pcdet.models import Detector
from pcdet.models.memory_format import place_model
from pcdet.models.weights import apply_weights, read_overlay
from pcdet.ops.backend import serving_backend
from pcdet.runtime.devices import amp_dtype, describe_device
from pcdet.runtime.faults import RestartNeeded
from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.runtime.ranks import Placement, Ranks
from pcdet.training.diagnostics.tensorboard_logger import TensorBoardLogger
from pcdet.training.settings import OptimizationSettings


@dataclass(frozen=True)
class EvaluationOptions:
    """What is chosen for one evaluation, beside its config.

    Attributes:
        output: The run's folder. The results go under its `eval/`.
        tag: The name of the innermost folder.
        overlay: Weights to lay over each checkpoint's, where they fit. They may supply what it lacks.
        batch_size: The frames in each of this rank's batches, or None for the config's.
        workers: The number of loader processes.
        use_amp: Whether to use mixed precision even if the config does not.
        report_time: Whether to report the model's time for a frame.
    """

    output: Path
    tag: str
    overlay: Path | None
    batch_size: int | None
    workers: int
    use_amp: bool
    report_time: bool


class _Outcome(NamedTuple):
    """A checkpoint's figures, and the frames on which it failed. Only the main rank has any."""

    metrics: dict[str, float]
    failures: list[DataError]


class CheckpointEvaluation:
    """Builds an experiment's model, and scores checkpoints of it. The folders are named as OpenPCDet names them.

    A frame that fails counts as having no detections. The figures are then saved, but they are not the model's, so the
    evaluation ends in an error.
    """

    def __init__(
        self, experiment: Experiment, options: EvaluationOptions, device: torch.device, placement: Placement
    ) -> None:
        self._experiment = experiment
        self._options = options
        self._device = device
        self._placement = placement

        self._optimization: OptimizationSettings | None = None  # a config that is only for testing needs none
        if experiment.config.get("OPTIMIZATION"):
            self._optimization = parse_settings(OptimizationSettings, experiment.config["OPTIMIZATION"], "OPTIMIZATION")
        self._amp_dtype = self._choose_amp_dtype()
        self._model = experiment.build_model()

    def run_one(self, checkpoint: Path) -> None:
        """Evaluate one checkpoint."""
        epoch = self._load_weights(checkpoint)
        evaluator = self._make_evaluator()
        folder = self._options.output / "eval" / f"epoch_{epoch}" / evaluator.source.split / self._options.tag
        with self._session(folder) as ranks:
            outcome = _evaluate(evaluator, ranks, checkpoint, folder)
            raise_together(outcome.failures)

    def run_all(self, checkpoint_folder: Path | None, first_epoch: int, patience: float) -> None:
        """Evaluate each checkpoint of a run that has no figures yet, also those that are still to come.

        Args:
            checkpoint_folder: Where they are, if not in the run's `ckpt/`.
            first_epoch: Earlier epochs are passed over.
            patience: The seconds to wait for the next checkpoint.
        """
        evaluator = self._make_evaluator()
        split = evaluator.source.split
        folder = self._options.output / "eval" / "eval_all_default" / self._options.tag
        checkpoint_folder = checkpoint_folder or self._options.output / "ckpt"
        done_list = folder / f"eval_list_{split}.txt"
        epochs = range(first_epoch, 0)
        if self._optimization:
            epochs = range(first_epoch, self._optimization.num_epochs + 1)

        with self._session(folder) as ranks, _curves(folder / f"tensorboard_{split}", ranks) as curves:
            failures = []
            for epoch, checkpoint in unevaluated(checkpoint_folder, done_list, epochs, patience, ranks):
                self._load_weights(checkpoint)
                outcome = _evaluate(evaluator, ranks, checkpoint, folder / f"epoch_{epoch}" / split)
                curves.add(outcome.metrics, epoch)
                failures += outcome.failures
            raise_together(failures)

    def _choose_amp_dtype(self) -> torch.dtype | None:
        """The type for mixed precision, or None for float32 throughout."""
        settings = self._optimization
        if settings and (settings.use_amp or self._options.use_amp):
            return amp_dtype(self._device, settings.amp_dtype)
        if self._options.use_amp:
            return amp_dtype(self._device, "auto")
        return None

    def _choose_batch_size(self) -> int:
        if self._options.batch_size:
            return self._options.batch_size
        if self._optimization:
            return self._optimization.batch_size_per_gpu
        return 1

    def _make_evaluator(self) -> Evaluator:
        frames = self._experiment.samples(training=False)
        check_scans(frames)
        return Evaluator(
            place_model(self._model, self._device),
            frames,
            self._choose_batch_size(),
            self._options.workers,
            self._amp_dtype,
            self._experiment.config.get("EVALUATION", {}),
            self._options.report_time,
        )

    def _load_weights(self, path: Path) -> str:
        """Load a checkpoint into the model. Returns its epoch, for a folder's name."""
        checkpoint = read_model_file(path)
        if is_exported(path):
            if self._options.overlay:
                raise PcdetError("an ONNX file's weights are fixed", path=path, fix="leave out --pretrained_model")
            amp = self._amp_dtype if self._options.use_amp else None  # the config's is that of training
            self._model = cast(Detector, ExportedDetector(self._experiment, checkpoint, path, self._device, amp))
            return "onnx"
        overlay = None
        if self._options.overlay:
            overlay = read_overlay(self._model, self._options.overlay)
        apply_weights(self._model, checkpoint["model_state"], path, over=overlay)

        numbers_in_name = re.findall(r"\d+", path.stem)
        if numbers_in_name:
            return numbers_in_name[-1]
        return str(checkpoint.get("epoch") or "no_number")

    @contextmanager
    def _session(self, folder: Path) -> Iterator[Ranks]:
        """Apply the config's runtime settings, copy the log to `folder`, and join the other ranks."""
        with self._experiment.runtime.applied(self._device), ExitStack() as stack:
            if self._placement.rank == 0:
                stack.enter_context(log_to_file(folder, "log_eval", ".txt"))
            log.info(f"Evaluating on {describe_device(self._device)}, with the {serving_backend(self._device)} backend")
            yield stack.enter_context(self._placement.join(self._device))


def _curves(folder: Path, ranks: Ranks) -> "closing[TensorBoardLogger]":
    """A TensorBoard log that only the main rank writes."""
    if ranks.is_main:
        return closing(TensorBoardLogger(folder))
    return closing(TensorBoardLogger(None))


def _evaluate(evaluator: Evaluator, ranks: Ranks, checkpoint: Path, folder: Path) -> _Outcome:
    """Detect with the weights that are loaded, and on the main rank score and save the result."""
    incidents = IncidentLog(folder, ranks.rank)
    failures: list[DataError] = []

    def on_incident(incident: Incident) -> None:
        incidents.record(incident)
        if incident.action is Action.NO_DETECTIONS and incident.cause is not Cause.NO_VOXELS:
            failures.append(DataError(f"frame {incident.frames[0]} counts as no detections: {incident.detail}"))

    log.info(f"Checkpoint: {checkpoint}")
    try:
        detections = evaluator.detect_all(ranks, on_incident)
    except RestartNeeded as error:
        raise PcdetError(f"the evaluation cannot go on: {error}", fix=_fix_for(error)) from error

    failures_of_all_ranks = []
    for failures_of_rank in ranks.gather(failures):
        failures_of_all_ranks += failures_of_rank
    if not ranks.is_main or detections is None:
        return _Outcome({}, [])

    metrics = evaluator.score(detections, folder)
    evaluator.draw(detections, folder / "preview.png")
    run_folder = checkpoint.absolute().parent.parent
    evaluator.report(detections, folder / REPORT_NAME, evaluator.training_curves(run_folder / "tensorboard"))
    return _Outcome(metrics, failures_of_all_ranks)


def _fix_for(error: RestartNeeded) -> str:
    if "the self-check of" in str(error):
        return "set PCDET_BACKEND=torch, which uses none of pcdet's kernels"
    return "run it again; if it recurs on a GPU, CUDA_LAUNCH_BLOCKING=1 places the error"
