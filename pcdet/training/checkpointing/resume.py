"""Chooses the checkpoint that a run goes on from, loads it, and says what has changed since it was saved."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from pcdet.console import log
from pcdet.errors import CheckpointError
from pcdet.models.weights import apply_weights, load_optimizer_state
from pcdet.runtime.incidents import Incident
from pcdet.training.checkpointing.checkpoint_folder import Checkpoint, CheckpointFolder
from pcdet.training.options import RunOptions

_ABSENT = "(not set)"
_SCHEDULE_KEYS = ("OPTIMIZATION.NUM_EPOCHS", "OPTIMIZATION.BATCH", "ranks", "frames")


class Origin(NamedTuple):
    """The file that --ckpt started a run from. With it on record, the same command goes on instead of starting over.

    Attributes:
        path: absolute, or None for a run that was not started with --ckpt.
        sha256: of its content, or None if that is not known.
    """

    path: str | None = None
    sha256: str | None = None

    @classmethod
    def of_run(cls, checkpoint: Checkpoint) -> "Origin":
        """That of the run which saved the checkpoint."""
        return cls(checkpoint.content.get("branched_from"), checkpoint.content.get("branched_from_sha256"))


class Start(NamedTuple):
    """Where a run goes on from.

    Attributes:
        checkpoint: what to load.
        origin: what the run's later checkpoints name as their origin.
        is_branch: whether --ckpt begins another history than the folder's.
    """

    checkpoint: Checkpoint
    origin: Origin
    is_branch: bool = False


def choose_start(folder: CheckpointFolder, options: RunOptions, report: Callable[[Incident], None]) -> Start | None:
    """The folder's newest checkpoint; or that of --ckpt, unless the folder's run was started from that very file."""
    if options.checkpoint is not None:
        return _start_with_given(options.checkpoint, folder, options.restarted, report)
    newest = folder.newest(report)
    if newest is None:
        return None
    return Start(newest, Origin.of_run(newest))


def _start_with_given(
    given: Path, folder: CheckpointFolder, restarted: bool, report: Callable[[Incident], None]
) -> Start:
    damage: list[Incident] = []  # it matters only if the run goes on from the folder
    newest = None
    with contextlib.suppress(CheckpointError):  # --ckpt is a way out of a folder of damaged files
        newest = folder.newest(damage.append)
    if newest and _is_origin(given, Origin.of_run(newest), folder, restarted):
        for incident in damage:
            report(incident)
        log.info(f"This run was started from {given}, so it goes on. To start from it again, use a new --output_dir.")
        return Start(newest, Origin.of_run(newest))
    checkpoint = Checkpoint.read(given)
    return Start(checkpoint, Origin(str(given.resolve()), _sha256(given)), is_branch=True)


def _is_origin(given: Path, origin: Origin, folder: CheckpointFolder, restarted: bool) -> bool:
    """By content. The path decides where the run itself may have replaced the file, or it is gone."""
    if origin.path is None:
        return False
    has_same_path = Path(origin.path).resolve() == given.resolve()
    is_in_folder = given.resolve().parent == folder.path.resolve()
    if has_same_path and (restarted or is_in_folder or origin.sha256 is None or not given.exists()):
        return True
    return given.is_file() and _sha256(given) == origin.sha256


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def restore(checkpoint: Checkpoint, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Load the weights and the optimiser's moments."""
    try:
        apply_weights(model, checkpoint.content["model_state"], checkpoint.path)
    except CheckpointError as error:
        fix = "use the config that it was trained with; or start afresh, in a new --output_dir and without --ckpt"
        raise CheckpointError(f"cannot resume: {error.problem}", path=checkpoint.path, fix=fix) from error
    load_optimizer_state(model, optimizer, checkpoint.content, checkpoint.path)


def list_changes(checkpoint: Checkpoint, facts: Mapping[str, Any]) -> list[str]:
    """Lines of the form `KEY: old -> new`. `facts` has this run's `config` and `run`, as a checkpoint would."""
    changes: list[str] = []
    for section in ("config", "run"):
        if section in checkpoint.content:
            changes.extend(_differences(checkpoint.content[section], facts[section], path=""))
    return changes


def report_changes(checkpoint: Checkpoint, changes: list[str], is_finished: bool) -> None:
    """Warn of the `list_changes`, and of what they do to the schedule."""
    if not changes:
        return
    lines = [f"The config or the run has changed since {checkpoint.path.name} was saved:"]
    lines += [f"    {change}" for change in changes]
    if not is_finished and any(change.startswith(_SCHEDULE_KEYS) for change in changes):
        lines.append("  The learning-rate schedule is redrawn for the new number of steps.")
    log.warning("\n".join(lines))


def _differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if _are_matching_lists_of_blocks(old, new):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            inner_path = f"{path}.{key}".lstrip(".")
            yield from _differences(old.get(key, _ABSENT), new.get(key, _ABSENT), inner_path)
    elif old != new:
        yield f"{path}: {old} -> {new}"


def _are_matching_lists_of_blocks(old: Any, new: Any) -> bool:
    """Such lists, like DATA_PROCESSOR, are compared block by block. Any other is shown whole."""
    if not isinstance(old, list) or not isinstance(new, list):
        return False
    return len(old) == len(new) and any(isinstance(item, dict) for item in new)
