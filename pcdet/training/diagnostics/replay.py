"""`pcdet replay`: runs an incident's batch again, whole and without the guard.

A sample is a pure function of seed, epoch and position, so an incident's line is enough to rebuild its batch.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from pcdet.config.settings import parse_settings, strict_keys
from pcdet.console import log
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.errors import PcdetError
from pcdet.experiment import Experiment
from pcdet.models import Batch, Detector, batch_to_device
from pcdet.models.memory_format import place_model
from pcdet.models.weights import apply_weights
from pcdet.runtime.devices import autocast, seed_everything
from pcdet.runtime.incident_log import FILE_NAME, Entry, parse_lines
from pcdet.runtime.incidents import Action, Cause
from pcdet.training.checkpointing.checkpoint_folder import Checkpoint, CheckpointFolder
from pcdet.training.checkpointing.run_folder import read_facts
from pcdet.training.diagnostics.incident_recorder import weights_path
from pcdet.training.diagnostics.non_finite import NonFiniteFinder
from pcdet.training.guard.runner import detector_loss
from pcdet.training.settings import OptimizationSettings


def replay(
    output: Path,
    line: int | None,
    checkpoint: Path | None,
    device: torch.device,
    override: Callable[[dict[str, Any]], list[str]],
) -> str | None:
    """Rebuild an incident's model and batch, and run forward and backward. An error in the model is raised as it is.

    Args:
        output: the run's folder.
        line: of its `incidents.jsonl`, counted from 1. By default the latest incident that cost a batch.
        checkpoint: the weights to use. By default those of that very step if they were kept, or else the nearest.
        device: where to run it.
        override: changes the run's config in place, as for data that has moved, and returns the keys that it set.

    Returns:
        Where the first non-finite value arose, or None if none did.
    """
    incident_file = output / FILE_NAME
    line, incident = _choose_incident(incident_file, line)
    step = incident["step"]
    rank = incident["rank"]
    log.info(f"Line {line}: {incident['cause']} at step {step} on rank {rank}. {incident.get('detail', '')}")

    kept_weights = weights_path(output, step, rank)
    weights = _choose_weights(checkpoint, kept_weights, output, incident["epoch"])
    facts = _facts_for(weights, kept_weights, output)
    config = facts["config"]
    seed = facts["run"]["seed"]
    overridden_keys = override(config)
    with strict_keys(overridden_keys):
        experiment = Experiment(config, incident_file)
        settings = parse_settings(OptimizationSettings, config["OPTIMIZATION"], "OPTIMIZATION")
        seed_everything(seed)
        model = place_model(experiment.build_model(), device)
    if weights is not None:
        apply_weights(model, weights.content["model_state"], weights.path)
    log.info(_describe_weights(weights, kept_weights, step))

    dataset = experiment.samples(training=True, seed=seed)
    batch = dataset.load(Request(incident["epoch"], incident["positions"])).batch
    if batch is None:
        raise PcdetError("the batch has no readable frame with voxels", path=incident_file, line=line)
    log.info(f"Frames: {', '.join(batch['frame_id'])}")
    log.info(_describe_largest_value(batch, dataset.pipeline.settings.point_feature_encoding.used_feature_list))

    seed_everything(seed, step, rank)
    with experiment.runtime.applied(device):
        return _find_non_finite(model, batch, device, settings.autocast_dtype(device))


def _choose_incident(path: Path, line: int | None) -> tuple[int, Entry]:
    """By default the latest incident that cost a batch, or else the latest that has one. Returns its line too."""
    if not path.is_file():
        raise PcdetError("no incident is on record", path=path, fix="give the output folder of a run that had one")
    with_batch = {}
    for number, entry in enumerate(parse_lines(path.read_bytes()), start=1):
        if entry.get("positions") and entry["frames"]:
            with_batch[number] = entry

    problem = "no training batch is on record here"
    if not with_batch:
        raise PcdetError(problem, path=path, line=line, fix="there is nothing to replay")
    if line is None:
        costly = [number for number, entry in with_batch.items() if _has_cost_its_batch(entry)]
        line = max(costly or with_batch)
    elif line not in with_batch:
        raise PcdetError(problem, path=path, line=line, fix=f"choose one that has, such as line {max(with_batch)}")
    return line, with_batch[line]


def _has_cost_its_batch(entry: Entry) -> bool:
    if entry["cause"] == Cause.UNREADABLE:  # the model never saw that frame
        return False
    return entry["action"] in (Action.SKIP, Action.STOP, Action.SET_ASIDE)


def _choose_weights(given: Path | None, kept: Path, output: Path, epoch: int) -> Checkpoint | None:
    """The given ones, those of the step, the last epoch's before it, or the newest. None means the initial ones."""
    if given is not None:
        return Checkpoint.read(given)
    if kept.is_file():
        return Checkpoint.read(kept)
    folder = CheckpointFolder(output / "ckpt")
    for completed_epochs, path in folder.epoch_files().items():  # newest first
        if completed_epochs <= epoch:
            return Checkpoint.read(path)
    return folder.newest(log.warning)


def _facts_for(weights: Checkpoint | None, kept: Path, output: Path) -> dict[str, Any]:
    """The step's own weights come with its config. The run may have been resumed with another since."""
    if weights is not None and weights.path == kept:
        return weights.content
    return read_facts(output)


def _describe_weights(weights: Checkpoint | None, kept: Path, step: int) -> str:
    if weights is None:
        text = "Weights: the initial ones"
        is_exact = step == 0
    else:
        text = f"Weights: {weights.path}"
        is_exact = weights.path == kept
    if is_exact:
        return text
    return f"{text}, not those of that step"


def _describe_largest_value(batch: Batch, features: Sequence[str]) -> str:
    """A spike has no non-finite value to find, and mostly comes from the points."""
    points = batch["points"]  # [P, 1 + C]: the frame, then the features
    values = points[:, 1:]
    row, column = divmod(int(values.abs().argmax()), values.shape[1])
    feature = f"column {column}"  # a processor may add some, which have no name
    if column < len(features):
        feature = features[column]
    frame = batch["frame_id"][int(points[row, 0])]
    return f"The points' largest value is {values[row, column]:.4g}, as {feature} in frame {frame}"


def _find_non_finite(model: Detector, batch: Batch, device: torch.device, amp_dtype: torch.dtype | None) -> str | None:
    with NonFiniteFinder(model.train()) as finder:
        with autocast(device, amp_dtype):
            loss, _ = detector_loss(model, batch_to_device(batch, device))
        log.info(f"Loss: {loss.item():.6g}")
        if finder.finding is None:
            loss.backward()
    return finder.finding
