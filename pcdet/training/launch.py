"""Everything before the first step and after the last: checks, the output folder, and the other ranks."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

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
from pcdet.models.memory_format import place_model
from pcdet.ops.self_check import SelfCheckWatcher, watching_self_checks
from pcdet.runtime.devices import device_of, seed_everything
from pcdet.runtime.faults import RestartNeeded, describe, examine
from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.runtime.ranks import LostContact, Placement, Ranks
from pcdet.streams import reporting_failed_writes
from pcdet.training.checkpointing.run_folder import claim, state_folder
from pcdet.training.diagnostics.heartbeat import Heartbeat, Progress, read_progress
from pcdet.training.diagnostics.incident_recorder import IncidentRecorder
from pcdet.training.diagnostics.post_mortem import post_mortem
from pcdet.training.diagnostics.quarantine import START_DEATHS, Quarantine
from pcdet.training.options import RunOptions
from pcdet.training.settings import OptimizationSettings
from pcdet.training.sync_norm import synchronise_batch_norm
from pcdet.training.trainer import Trainer
from pcdet.training.validation import Validator


def train(experiment: Experiment, options: RunOptions, device: torch.device, placement: Placement) -> None:
    """One rank's whole `pcdet train`: from the config to the last checkpoint.

    Raises:
        Interrupted: after Ctrl-C or SIGTERM, with the progress saved.
        RestartNeeded: for whatever a new process may get past.
        PcdetError: for whatever the user must fix first.
    """
    settings = parse_settings(OptimizationSettings, experiment.config.get("OPTIMIZATION", {}), "OPTIMIZATION")
    seed_everything(options.seed)
    model = place_model(experiment.build_model(), device)
    if options.sync_batch_norm and placement.world_size > 1:
        synchronise_batch_norm(model)
    incidents = IncidentLog(options.output, placement.rank)

    with _using_output_folder(options.output, incidents), placement.join(device) as ranks:
        # torchrun counts a restart only on the machines where a rank failed.
        options = dataclasses.replace(options, restarted=any(ranks.gather(options.restarted)))
        quarantine = _examine_last_death(options, incidents, ranks)

        with _leaving_a_heartbeat(options, settings, quarantine, ranks, device) as heartbeat:
            if quarantine.cannot_start:
                raise _cannot_start(incidents)
            heartbeat.working_untimed_on(Progress(preparing=True))
            dataset, evaluator = _prepare_data(experiment, model, settings, options)
            if ranks.is_main and not options.restarted:
                _check_data(model, dataset, evaluator)
            facts = _facts_of_run(experiment, options, dataset, ranks)
            heartbeat.working_untimed_on(Progress(preparing=True, waiting=ranks.world_size > 1))
            ranks.barrier()  # before any wait is timed
            heartbeat.working_untimed_on(Progress())

            recorder = IncidentRecorder(incidents, heartbeat, quarantine, model, facts, experiment.config_file)
            validator = None
            if evaluator is not None:
                validator = Validator(evaluator, options, settings.num_epochs, recorder)
            Trainer(model, dataset, validator, settings, options, recorder).run()


def record_last_death(output: Path) -> Path | None:
    """For a supervisor that starts no further process. Returns the incident log, unless the run never began."""
    if not state_folder(output).is_dir():
        return None
    incidents = IncidentLog(output)
    with claim(output):
        post_mortem(state_folder(output), restarted=True, incidents=incidents)
    return incidents.path


@contextmanager
def _using_output_folder(output: Path, incidents: IncidentLog) -> Iterator[None]:
    """Any rank records its failed writes. The main one also locks the folder, logs to it, and sums up at the end."""

    def record_failed_write(detail: str) -> None:
        incidents.record(Incident(Cause.FAILED_WRITE, Action.RETRY, detail=detail))

    with ExitStack() as stack:
        stack.enter_context(reporting_failed_writes(record_failed_write))
        stack.callback(incidents.flush)
        if incidents.rank == 0:
            stack.enter_context(claim(output))
            stack.enter_context(log_to_file(output, "train"))
            stack.callback(lambda: log.info(incidents.summary()))
        yield


def _examine_last_death(options: RunOptions, incidents: IncidentLog, ranks: Ranks) -> Quarantine:
    """The main rank records how the last process ended, and tells all ranks what to avoid."""
    quarantine = Quarantine()
    if ranks.is_main:
        quarantine = post_mortem(state_folder(options.output), options.restarted, incidents)
    return ranks.from_main(quarantine)


def _cannot_start(incidents: IncidentLog) -> PcdetError:
    problem = f"the process died {START_DEATHS} times before its first step"
    fix = "this file says where. If it was killed, free some memory; `pcdet prepare` prepares the data alone"
    return PcdetError(problem, path=incidents.path, fix=fix)


def _prepare_data(
    experiment: Experiment, model: Detector, settings: OptimizationSettings, options: RunOptions
) -> tuple[FrameDataset, Evaluator | None]:
    """The training frames, and an evaluator on the validation frames unless the run does without."""
    dataset = experiment.samples(training=True, seed=options.seed)
    check_scans(dataset)
    check_labels(dataset)
    if not options.validate:
        return dataset, None
    evaluator = Evaluator(
        model,
        experiment.samples(training=False),
        settings.batch_size_per_gpu,
        options.workers,
        settings.autocast_dtype(device_of(model)),
        experiment.config.get("EVALUATION", {}),
    )
    return dataset, evaluator


def _check_data(model: Detector, dataset: FrameDataset, evaluator: Evaluator | None) -> None:
    datasets = [dataset]
    if evaluator is not None:
        datasets.append(evaluator.samples)
    check_quickly(model, *datasets)


def _facts_of_run(experiment: Experiment, options: RunOptions, dataset: FrameDataset, ranks: Ranks) -> dict[str, Any]:
    """The entries that every checkpoint has, so that it can be used, replayed and compared without its config."""
    run = {
        "seed": options.seed,
        "frames": len(dataset),
        "ranks": ranks.world_size,
        "sync_bn": options.sync_batch_norm,
    }
    return {"config": experiment.resolved_config(), "run": run, "scan_profile": profile_of(dataset.source)}


@contextmanager
def _leaving_a_heartbeat(
    options: RunOptions, settings: OptimizationSettings, quarantine: Quarantine, ranks: Ranks, device: torch.device
) -> Iterator[Heartbeat]:
    """Keep on record what this rank is doing, a kernel's self-check included, and how it ends."""
    folder = state_folder(options.output)
    hang_timeout = None
    if options.supervised:  # or nothing would start again what the watchdog ends
        hang_timeout = settings.guard.hang_timeout
    with (
        Heartbeat(folder, ranks.rank, hang_timeout) as heartbeat,
        _recording_the_end(heartbeat, folder, device),
        watching_self_checks(SelfCheckWatcher(heartbeat.checking_kernel, quarantine.kernels)),
    ):
        yield heartbeat


@contextmanager
def _recording_the_end(heartbeat: Heartbeat, folder: Path, device: torch.device) -> Iterator[None]:
    """Leave word of how this rank ended, and raise `RestartNeeded` for whatever a new process may get past."""
    try:
        yield
    except Exception as error:
        fault = examine(error, device)
        has_lost_contact = isinstance(error, LostContact) and not fault.needs_new_process
        if has_lost_contact:
            stop = _stop_of_another_rank(folder)
            if stop is not None:
                heartbeat.sign_off()
                raise stop from None
        if isinstance(error, RestartNeeded) or fault.needs_new_process or fault.cause is Cause.OUT_OF_MEMORY:
            fatal_error = fault.detail
            if has_lost_contact or type(error) is RestartNeeded:  # their messages are diagnoses already
                fatal_error = str(error)
            heartbeat.dying(fatal_error, has_lost_contact)
            raise RestartNeeded(fatal_error) from error
        heartbeat.sign_off(describe(error))
        raise
    except BaseException:  # a signal
        heartbeat.sign_off()
        raise
    heartbeat.sign_off()


def _stop_of_another_rank(folder: Path) -> TrainingStopped | None:
    """A rank that has stopped with a diagnosis is not dead, and a restart would only repeat its error."""
    for rank, progress in read_progress(folder).items():
        if progress.signed_off and progress.fatal_error:
            return TrainingStopped(f"rank {rank} stopped: {progress.fatal_error}")
    return None
