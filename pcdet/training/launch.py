"""Everything before the first step and after the last: checks, the output folder, and the other ranks."""

from contextlib import ExitStack

import torch

from pcdet.config.settings import parse_settings
from pcdet.console import log, log_to_file
from pcdet.experiment import Experiment
from pcdet.inference.evaluator import Evaluator
from pcdet.inspection.check import check_quickly
from pcdet.inspection.likeness import profile_of
from pcdet.inspection.preflight import check_labels, check_scans
from pcdet.runtime.devices import amp_dtype, seed_everything
from pcdet.runtime.faults import RestartNeeded, classify, describe
from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Cause
from pcdet.runtime.ranks import Placement
from pcdet.training.evidence import Evidence
from pcdet.training.loop import Trainer
from pcdet.training.options import RunOptions
from pcdet.training.run_folder import claim, save_facts, state_folder
from pcdet.training.settings import Optimization
from pcdet.training.sync_norm import synchronise_batch_norm
from pcdet.training.validation import Validation
from pcdet.training.vitals import Vitals, post_mortem


def train(experiment: Experiment, options: RunOptions, device: torch.device, placement: Placement) -> None:
    settings = parse_settings(Optimization, experiment.config.get("OPTIMIZATION", {}), "OPTIMIZATION")
    seed_everything(options.seed)
    model = experiment.build_model().to(device)
    half = amp_dtype(device, settings.amp_dtype) if settings.use_amp else None
    if options.sync_batch_norm and placement.size > 1:
        synchronise_batch_norm(model)

    samples = experiment.samples(training=True, seed=options.seed)
    check_scans(samples)
    check_labels(samples)
    evaluator = None
    if options.validate:
        frames, metric = experiment.samples(training=False), experiment.config.get("EVALUATION", {})
        evaluator = Evaluator(model, frames, settings.batch_size_per_gpu, options.workers, half, metric)

    with ExitStack() as stack:
        incidents, first = IncidentLog(options.output, placement.rank), placement.rank == 0
        if first:
            stack.enter_context(claim(options.output))
            stack.enter_context(log_to_file(options.output, "train"))
            stack.callback(lambda: log.info(incidents.summary()))
            if not options.restarted:
                check_quickly(model, samples, *([evaluator.samples] if evaluator else []))
        quarantine = post_mortem(state_folder(options.output), options.restarted, incidents) if first else None
        quarantine = stack.enter_context(placement.join(device)).gather(quarantine)[0]
        assert quarantine is not None
        timeout = settings.guard.hang_timeout if options.supervised else None
        vitals = stack.enter_context(Vitals(state_folder(options.output), placement.rank, timeout))
        run = {
            "seed": options.seed,
            "frames": len(samples),
            "ranks": placement.size,
            "sync_bn": options.sync_batch_norm,
        }
        facts = {"config": experiment.config, "run": run, "scan_profile": profile_of(samples.source)}
        evidence = Evidence(incidents, vitals, quarantine, model, facts)
        validation = Validation(evaluator, options, settings.num_epochs, evidence) if evaluator else None
        try:
            trainer = Trainer(model, samples, validation, settings, options, evidence)
            if first:  # only now, so that a refused resume leaves the saved config as it was
                save_facts(options.output, evidence.facts, experiment.config_file)
                trainer.saver.folder.remove_partial_files()
            trainer.run()
        except BaseException as error:
            if isinstance(error, RestartNeeded) or classify(error) is Cause.LOST_DEVICE:
                vitals.dying(describe(error))
                raise RestartNeeded(str(error)) from error
            vitals.sign_off()
            raise
        vitals.sign_off()
