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
from pcdet.io.checkpoints import read_checkpoint
from pcdet.models.weights import apply_weights, load_optimizer_state
from pcdet.runtime.incidents import Incident
from pcdet.training.checkpointing.checkpoint_folder import CheckpointFolder, Saved
from pcdet.training.options import RunOptions

_ABSENT = "(not set)"
_SCHEDULE_KEYS = ("OPTIMIZATION.NUM_EPOCHS", "OPTIMIZATION.BATCH", "ranks", "frames")


class Origin(NamedTuple):
    """The file that --ckpt started a run from."""

    path: str | None = None
    sha256: str | None = None

    @classmethod
    def of_run(cls, saved: Saved) -> "Origin":
        return cls(saved.content.get("branched_from"), saved.content.get("branched_from_sha256"))


class Start(NamedTuple):
    saved: Saved
    origin: Origin
    is_branch: bool = False  # --ckpt begins another history than the folder's


def choose_start(folder: CheckpointFolder, options: RunOptions, report: Callable[[Incident], None]) -> Start | None:
    """The folder's newest checkpoint; or that of --ckpt, unless the folder's run was started from that very file."""
    given = options.checkpoint
    if given is None:
        newest = folder.newest(report)
        return None if newest is None else Start(newest, Origin.of_run(newest))

    damage: list[Incident] = []
    newest = None
    with contextlib.suppress(CheckpointError):  # --ckpt is a way out of a folder of damaged files
        newest = folder.newest(damage.append)
    if newest and _is_origin(given, Origin.of_run(newest), folder, options.restarted):
        for incident in damage:
            report(incident)
        log.info(f"This run was started from {given}, so it goes on. To start from it again, use a new --output_dir.")
        return Start(newest, Origin.of_run(newest))
    saved = Saved(given, read_checkpoint(given))
    return Start(saved, Origin(str(given.resolve()), _sha256(given)), is_branch=True)


def _is_origin(given: Path, origin: Origin, folder: CheckpointFolder, restarted: bool) -> bool:
    """By content. The path decides where the run itself may have replaced the file, or it is gone."""
    if origin.path is None:
        return False
    has_same_path = Path(origin.path).resolve() == given.resolve()
    is_ours = given.resolve().parent == folder.path.resolve()
    if has_same_path and (restarted or is_ours or origin.sha256 is None or not given.exists()):
        return True
    return given.is_file() and _sha256(given) == origin.sha256


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def restore(saved: Saved, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """The weights and the optimiser's moments."""
    try:
        apply_weights(model, saved.content["model_state"], saved.path)
    except CheckpointError as error:
        fix = "use the config that it was trained with; or start afresh, in a new --output_dir and without --ckpt"
        raise CheckpointError(f"cannot resume: {error.problem}", path=saved.path, fix=fix) from error
    load_optimizer_state(model, optimizer, saved.content, saved.path)


def list_changes(saved: Saved, now: Mapping[str, Any]) -> list[str]:
    """Lines of the form `KEY: old -> new`. `now` has the same `config` and `run` entries as a checkpoint."""
    sections = [key for key in ("config", "run") if key in saved.content]
    return [line for key in sections for line in _differences(saved.content[key], now[key], "")]


def report_changes(saved: Saved, changes: list[str], is_finished: bool) -> None:
    if not changes:
        return
    lines = [f"The config or the run has changed since {saved.path.name} was saved:"]
    lines += [f"    {change}" for change in changes]
    if not is_finished and any(change.startswith(_SCHEDULE_KEYS) for change in changes):
        lines.append("  The learning-rate schedule is redrawn for the new number of steps.")
    log.warning("\n".join(lines))


def _differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if (
        isinstance(old, list)
        and isinstance(new, list)
        and len(old) == len(new)
        and any(isinstance(v, dict) for v in new)
    ):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield f"{path}: {old} -> {new}"
