"""Runs an incident's batch again, without the guard."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pcdet.config.settings import parse_settings
from pcdet.console import log
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.errors import PcdetError
from pcdet.experiment import Experiment
from pcdet.io.checkpoints import read_checkpoint
from pcdet.models import Batch, batch_to_device
from pcdet.models.weights import apply_weights
from pcdet.runtime.devices import amp_dtype, autocast, seed_everything
from pcdet.runtime.incident_log import FILE_NAME, parse_lines
from pcdet.runtime.incidents import Action, Cause
from pcdet.training.checkpointing.checkpoint_folder import CheckpointFolder
from pcdet.training.checkpointing.run_folder import read_facts
from pcdet.training.diagnostics.incident_recorder import weights_path
from pcdet.training.diagnostics.non_finite import NonFiniteFinder
from pcdet.training.guard.runner import detector_loss
from pcdet.training.settings import Optimization


def replay(output: Path, line: int | None, checkpoint: Path | None, device: torch.device) -> str | None:
    """Where the first non-finite value arose, if one did. An error in the model is raised with its traceback."""
    line, incident = _choose(output / FILE_NAME, line)
    step, rank = incident["step"], incident["rank"]
    log.info(f"Line {line}: {incident['cause']} at step {step} on rank {rank}. {incident.get('detail', '')}")
    exact = weights_path(output, step, rank)
    path = checkpoint or (exact if exact.is_file() else _nearest_checkpoint(output, incident["epoch"]))
    content = read_checkpoint(path) if path else {}
    facts = content if path == exact else read_facts(output)

    experiment, seed = Experiment(facts["config"], output / FILE_NAME), facts["run"]["seed"]
    settings = parse_settings(Optimization, experiment.config["OPTIMIZATION"], "OPTIMIZATION")
    seed_everything(seed)
    model = experiment.build_model().to(device)
    if path:
        apply_weights(model, content["model_state"], path)
    is_exact = path == exact or (path is None and step == 0)
    log.info(f"Weights: {path or 'the initial ones'}{'' if is_exact else ', not those of that step'}")
    batch = experiment.samples(True, seed).load(Request(incident["epoch"], incident["positions"])).batch
    if batch is None:
        raise PcdetError("the batch has no readable frame with voxels", path=output / FILE_NAME, line=line)
    log.info(f"Frames: {', '.join(batch['frame_id'])}")
    log.info(_largest_value(batch, experiment.pipelines[True].settings.point_feature_encoding.used_feature_list))

    seed_everything(seed, step, rank)
    with experiment.runtime.applied(device), NonFiniteFinder(model.train()) as finder:
        with autocast(device, amp_dtype(device, settings.amp_dtype) if settings.use_amp else None):
            loss, _ = detector_loss(model, batch_to_device(batch, device))
        log.info(f"Loss: {loss.item():.6g}")
        if finder.finding is None:
            loss.backward()
    return finder.finding


def _largest_value(batch: Batch, features: Sequence[str]) -> str:
    """A spike has no non-finite value to find, and mostly comes from the points."""
    points = batch["points"]  # [P, 1 + C]
    row, column = divmod(int(points[:, 1:].abs().argmax()), points.shape[1] - 1)
    feature = features[column] if column < len(features) else f"column {column}"  # a processor may add some
    frame = batch["frame_id"][int(points[row, 0])]
    return f"The points' largest value is {points[row, 1 + column]:.4g}, as {feature} in frame {frame}"


def _choose(path: Path, line: int | None) -> tuple[int, dict[str, Any]]:
    """By default the latest incident that cost a batch, or else the latest that has one."""
    if not path.is_file():
        raise PcdetError("no incident is on record", path=path, fix="give the output folder of a run that had one")
    entries = enumerate(parse_lines(path.read_bytes()), 1)
    usable = {number: entry for number, entry in entries if entry.get("positions") and entry["frames"]}
    if not usable or (line is not None and line not in usable):
        fix = f"choose one that has, such as line {max(usable)}" if usable else "there is nothing to replay"
        raise PcdetError("no training batch is on record here", path=path, line=line, fix=fix)
    serious = [
        number
        for number, entry in usable.items()
        if entry["action"] in (Action.SKIP, Action.STOP, Action.SET_ASIDE) and entry["cause"] != Cause.UNREADABLE
    ]
    line = line or max(serious or usable)
    return line, usable[line]


def _nearest_checkpoint(output: Path, epoch: int) -> Path | None:
    """The last epoch before the incident, or else the newest."""
    earlier = [path for number, path in CheckpointFolder(output / "ckpt").epoch_files().items() if number <= epoch]
    newest = None if earlier else CheckpointFolder(output / "ckpt").newest(log.warning)
    return earlier[0] if earlier else newest and newest.path
