"""Everything before the first step and after the last: checks, the output folder, and the other ranks."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from pcdet.checks.check import check_quickly
from pcdet.checks.preflight import check_labels, check_scans
from pcdet.checks.scan_profile import profile_of
from pcdet.config.settings import parse_settings
from pcdet.console import log, log_to_file
from pcdet.datasets.loading.frame_dataset import FrameDataset
from pcdet.errors import PcdetError, TrainingStopped
from pcdet.evaluation.evaluator import Evaluator
from pcdet.experiment import Experiment
from pcdet.models import Detector
from pcdet.ops.checked import SelfCheckWatcher, watching_self_checks
from pcdet.runtime.devices import amp_dtype, device_of, seed_everything
from pcdet.runtime.faults import RestartNeeded, describe, examine
from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.runtime.ranks import LostContact, Placement
from pcdet.streams import reporting_failed_writes
from pcdet.training.checkpointing.run_folder import claim, state_folder
from pcdet.training.diagnostics.heartbeat import Heartbeat, Progress, read_notes
from pcdet.training.diagnostics.incident_recorder import IncidentRecorder
from pcdet.training.diagnostics.post_mortem import START_DEATHS, post_mortem
from pcdet.training.options import RunOptions
from pcdet.training.settings import Optimization
from pcdet.training.sync_norm import synchronise_batch_norm
from pcdet.training.trainer import Trainer
from pcdet.training.validation import Validation


def train(experiment: Experiment, options: RunOptions, device: torch.device, placement: Placement) -> None:
    settings = parse_settings(Optimization, experiment.config.get("OPTIMIZATION", {}), "OPTIMIZATION")
    seed_everything(options.seed)
    model = experiment.build_model().to(device)
    if options.sync_batch_norm and placement.world_size > 1:
        synchronise_batch_norm(model)
    folder = state_folder(options.output)
    incidents = IncidentLog(options.output, placement.rank)

    def record_failed_write(detail: str) -> None:
        incidents.record(Incident(Cause.FAILED_WRITE, Action.RETRY, detail=detail))

    with ExitStack() as stack:
        stack.enter_context(reporting_failed_writes(record_failed_write))
        stack.callback(incidents.flush)
        if placement.rank == 0:
            stack.enter_context(claim(options.output))
            stack.enter_context(log_to_file(options.output, "train"))
            stack.callback(lambda: log.info(incidents.summary()))
        ranks = stack.enter_context(placement.join(device))
        # torchrun counts a restart only on the machines where a rank failed.
        options = dataclasses.replace(options, restarted=any(ranks.gather(options.restarted)))
        quarantine = ranks.gather(post_mortem(folder, options.restarted, incidents) if ranks.is_main else None)[0]
        assert quarantine is not None
        timeout = settings.guard.hang_timeout if options.supervised else None
        heartbeat = stack.enter_context(Heartbeat(folder, placement.rank, timeout))
        stack.enter_context(_noting_the_end(heartbeat, folder, device))
        stack.enter_context(watching_self_checks(SelfCheckWatcher(heartbeat.checking_kernel, quarantine.kernels)))

        if quarantine.cannot_start:
            problem = f"the process died {START_DEATHS} times before its first step"
            fix = "this file says where. If it was killed, free some memory; `pcdet prepare` prepares the data alone"
            raise PcdetError(problem, path=incidents.path, fix=fix)
        heartbeat.take_time(Progress(preparing=True))
        samples, evaluator = _prepare_data(experiment, model, settings, options)
        if ranks.is_main and not options.restarted:
            check_quickly(model, samples, *([evaluator.samples] if evaluator else []))
        run = {
            "seed": options.seed,
            "frames": len(samples),
            "ranks": ranks.world_size,
            "sync_bn": options.sync_batch_norm,
        }
        facts = {"config": experiment.resolved_config(), "run": run, "scan_profile": profile_of(samples.source)}
        heartbeat.take_time(Progress(preparing=True, waiting=ranks.world_size > 1))
        ranks.gather(None)  # before any wait is timed
        heartbeat.take_time(Progress())

        evidence = IncidentRecorder(incidents, heartbeat, quarantine, model, facts, experiment.config_file)
        validation = Validation(evaluator, options, settings.num_epochs, evidence) if evaluator else None
        Trainer(model, samples, validation, settings, options, evidence).run()


def record_last_death(output: Path) -> Path | None:
    """For a supervisor that starts no further process. Returns the incident log, unless the run never began."""
    if not state_folder(output).is_dir():
        return None
    incidents = IncidentLog(output)
    with claim(output):
        post_mortem(state_folder(output), restarted=True, incidents=incidents)
    return incidents.path


def _prepare_data(
    experiment: Experiment, model: Detector, settings: Optimization, options: RunOptions
) -> tuple[FrameDataset, Evaluator | None]:
    samples = experiment.samples(training=True, seed=options.seed)
    check_scans(samples)
    check_labels(samples)
    if not options.validate:
        return samples, None
    half = amp_dtype(device_of(model), settings.amp_dtype) if settings.use_amp else None
    frames = experiment.samples(training=False)
    metric = experiment.config.get("EVALUATION", {})
    return samples, Evaluator(model, frames, settings.batch_size_per_gpu, options.workers, half, metric)


@contextmanager
def _noting_the_end(heartbeat: Heartbeat, folder: Path, device: torch.device) -> Iterator[None]:
    """Leave word of how this rank ended, and raise `RestartNeeded` for whatever a new process may get past."""
    try:
        yield
    except Exception as error:
        fault = examine(error, device)
        lost_contact = isinstance(error, LostContact) and not fault.needs_new_process
        if lost_contact and (stop := _stop_of_another_rank(folder)):
            heartbeat.sign_off()
            raise stop from None
        if isinstance(error, RestartNeeded) or fault.needs_new_process or fault.cause is Cause.OUT_OF_MEMORY:
            fatal_error = str(error) if lost_contact or type(error) is RestartNeeded else fault.detail
            heartbeat.dying(fatal_error, lost_contact)
            raise RestartNeeded(fatal_error) from error
        heartbeat.sign_off(describe(error))
        raise
    except BaseException:  # a signal
        heartbeat.sign_off()
        raise
    heartbeat.sign_off()


def _stop_of_another_rank(folder: Path) -> TrainingStopped | None:
    """A rank that has stopped with a diagnosis is not dead, and a restart would only repeat its error."""
    for rank, note in read_notes(folder).items():
        if note.signed_off and note.fatal_error:
            return TrainingStopped(f"rank {rank} stopped: {note.fatal_error}")
    return None
