"""Run a checkpoint on the test frames, and score it."""

import argparse
import re
from contextlib import ExitStack
from pathlib import Path

from pcdet.cli import arguments
from pcdet.console import log, log_to_file
from pcdet.errors import DataError, PcdetError, raise_together


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run_arguments(parser)
    parser.add_argument("--ckpt", type=Path, required=True, metavar="FILE", help="a checkpoint of pcdet or OpenPCDet")
    parser.add_argument("--eval_tag", default="default", metavar="NAME", help="names this evaluation's folder")


def run(args: argparse.Namespace) -> None:
    from pcdet.config.settings import parse_settings
    from pcdet.inference.evaluator import Evaluator
    from pcdet.inspection.preflight import check_scans
    from pcdet.io.checkpoints import read_checkpoint
    from pcdet.models.weights import apply_weights
    from pcdet.ops.backend import serving_backend
    from pcdet.runtime.devices import amp_dtype, describe_device
    from pcdet.runtime.faults import RestartNeeded
    from pcdet.runtime.incident_log import IncidentLog
    from pcdet.runtime.incidents import Action, Cause, Incident
    from pcdet.training.settings import Optimization

    placement, device = arguments.place_process(args)
    experiment = arguments.load_experiment(args)
    block = experiment.config.get("OPTIMIZATION")
    settings = parse_settings(Optimization, block, "OPTIMIZATION") if block else None
    half = (
        amp_dtype(device, settings.amp_dtype if settings else "auto")
        if args.use_amp or (settings and settings.use_amp)
        else None
    )
    model, checkpoint = experiment.build_model(), read_checkpoint(args.ckpt)
    apply_weights(model, checkpoint["model_state"], args.ckpt)
    samples = experiment.samples(training=False)
    check_scans(samples)
    batch_size = args.batch_size or (settings.batch_size_per_gpu if settings else 1)
    evaluator = Evaluator(model.to(device), samples, batch_size, args.workers, half)

    epoch = (re.findall(r"\d+", args.ckpt.stem) or [checkpoint.get("epoch") or "no_number"])[-1]
    output = arguments.output_folder(args, experiment.config_file)
    folder = output / "eval" / f"epoch_{epoch}" / samples.source.split / args.eval_tag
    incidents, failures = IncidentLog(folder, placement.rank), list[DataError]()

    def report(incident: Incident) -> None:
        incidents.record(incident)
        if incident.action is Action.NO_DETECTIONS and incident.cause is not Cause.NO_VOXELS:
            failures.append(DataError(f"frame {incident.frames[0]} counts as no detections: {incident.detail}"))

    with experiment.runtime.applied(device), ExitStack() as stack:
        if placement.rank == 0:
            stack.enter_context(log_to_file(folder, "log_eval"))
        log.info(f"Evaluating {args.ckpt} on {describe_device(device)}, with the {serving_backend(device)} backend")
        ranks = stack.enter_context(placement.join(device))
        try:
            found = evaluator.detect_all(ranks, report)
        except RestartNeeded as error:
            raise PcdetError(f"the evaluation cannot go on: {error}", fix="run it again") from error
        everyone = [failure for own in ranks.gather(failures) for failure in own]
        if ranks.is_first and found is not None:
            evaluator.score(found, folder)
            evaluator.draw(found, folder / "preview.png")
            raise_together(everyone)  # the figures are saved, but they are not the model's
