"""Run a checkpoint on the test frames, and score it."""

import argparse
import re
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from pcdet.cli import arguments
from pcdet.cli.arguments import at_least
from pcdet.console import log, log_to_file
from pcdet.errors import DataError, PcdetError, raise_together

if TYPE_CHECKING:
    from pcdet.evaluation.evaluator import Evaluator
    from pcdet.models import Detector
    from pcdet.runtime.ranks import Ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run_arguments(parser)
    add = parser.add_argument
    which = parser.add_argument_group("checkpoints")
    which.add_argument("--ckpt", type=Path, metavar="FILE", help="a checkpoint of pcdet or OpenPCDet")
    which.add_argument("--pretrained_model", type=Path, metavar="FILE", help="weights to lay over it, where they fit")
    add("--eval_tag", default="default", metavar="NAME", help="names this evaluation's folder")
    add("--infer_time", action="store_true", help="report the model's time for a frame")
    add = parser.add_argument_group("every checkpoint of a run").add_argument
    add("--eval_all", action="store_true", help="instead of --ckpt; it waits for those still to come")
    add("--ckpt_dir", type=Path, metavar="DIR", help="default: ckpt/ in the output folder")
    add("--start_epoch", type=at_least(0), default=0, metavar="N", help="default: %(default)s")
    add("--max_waiting_mins", type=at_least(0, float), default=30, metavar="N", help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    if not (args.ckpt or args.eval_all):
        raise PcdetError("no checkpoint is named", fix="give --ckpt FILE, or --eval_all")

    from pcdet.checks.preflight import check_scans
    from pcdet.config.settings import parse_settings
    from pcdet.evaluation.checkpoint_watcher import unevaluated
    from pcdet.evaluation.evaluator import Evaluator
    from pcdet.ops.backend import serving_backend
    from pcdet.runtime.devices import amp_dtype, describe_device
    from pcdet.training.diagnostics.tensorboard_logger import TensorBoardLogger
    from pcdet.training.settings import Optimization

    placement, device = arguments.place_process(args)
    experiment = arguments.load_experiment(args)
    block = experiment.config.get("OPTIMIZATION")
    settings = parse_settings(Optimization, block, "OPTIMIZATION") if block else None
    use_amp = args.use_amp or (settings and settings.use_amp)
    half = amp_dtype(device, settings.amp_dtype if settings else "auto") if use_amp else None
    model, output = experiment.build_model(), arguments.output_folder(args, experiment.config_file)
    epoch = None if args.eval_all else _load(model, args.ckpt, args.pretrained_model)
    samples = experiment.samples(training=False)
    check_scans(samples)
    batch_size, split = args.batch_size or (settings.batch_size_per_gpu if settings else 1), samples.source.split
    metric = experiment.config.get("EVALUATION", {})
    evaluator = Evaluator(model.to(device), samples, batch_size, args.workers, half, metric, args.infer_time)

    folder = output / "eval" / ("eval_all_default" if args.eval_all else f"epoch_{epoch}/{split}") / args.eval_tag
    with experiment.runtime.applied(device), ExitStack() as stack:
        if placement.rank == 0:
            stack.enter_context(log_to_file(folder, "log_eval", ".txt"))
        log.info(f"Evaluating on {describe_device(device)}, with the {serving_backend(device)} backend")
        ranks = stack.enter_context(placement.join(device))
        if not args.eval_all:
            raise_together(_evaluate(evaluator, ranks, args.ckpt, folder)[1])  # saved, but they are not the model's
            return
        board = stack.enter_context(
            closing(TensorBoardLogger(folder / f"tensorboard_{split}" if ranks.is_main else None))
        )
        epochs, failures = range(args.start_epoch, settings.num_epochs + 1 if settings else 0), []
        places = args.ckpt_dir or output / "ckpt", folder / f"eval_list_{split}.txt"
        for number, path in unevaluated(*places, epochs, 60 * args.max_waiting_mins, ranks):
            _load(model, path, args.pretrained_model)
            metrics, failed = _evaluate(evaluator, ranks, path, folder / f"epoch_{number}" / split)
            board.add(metrics, number)
            failures += failed
        raise_together(failures)


def _load(model: "Detector", path: Path, overlay: Path | None) -> object:
    """Returns the epoch, for a folder's name. The overlay may supply what the checkpoint lacks."""
    from pcdet.io.checkpoints import read_checkpoint
    from pcdet.models.weights import apply_weights, read_overlay

    checkpoint = read_checkpoint(path)
    apply_weights(model, checkpoint["model_state"], path, over=read_overlay(model, overlay) if overlay else None)
    return (re.findall(r"\d+", path.stem) or [checkpoint.get("epoch") or "no_number"])[-1]


def _evaluate(
    evaluator: "Evaluator", ranks: "Ranks", path: Path, folder: Path
) -> tuple[dict[str, float], list[DataError]]:
    """On the first rank: the figures, and the frames that failed."""
    from pcdet.runtime.faults import RestartNeeded
    from pcdet.runtime.incident_log import IncidentLog
    from pcdet.runtime.incidents import Action, Cause, Incident

    incidents, failures = IncidentLog(folder, ranks.rank), list[DataError]()

    def report(incident: Incident) -> None:
        incidents.record(incident)
        if incident.action is Action.NO_DETECTIONS and incident.cause is not Cause.NO_VOXELS:
            failures.append(DataError(f"frame {incident.frames[0]} counts as no detections: {incident.detail}"))

    log.info(f"Checkpoint: {path}")
    try:
        found = evaluator.detect_all(ranks, report)
    except RestartNeeded as error:
        fix = "run it again; if it recurs on a GPU, CUDA_LAUNCH_BLOCKING=1 places the error"
        if "the self-check of" in str(error):
            fix = "set PCDET_BACKEND=torch, which uses none of pcdet's kernels"
        raise PcdetError(f"the evaluation cannot go on: {error}", fix=fix) from error
    everyone = [failure for own in ranks.gather(failures) for failure in own]
    if not ranks.is_main or found is None:
        return {}, []
    metrics = evaluator.score(found, folder)
    evaluator.draw(found, folder / "preview.png")
    return metrics, everyone
