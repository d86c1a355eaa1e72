"""The checkpoints that `--eval_all` goes through, as a training run saves them."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

from pcdet.console import log
from pcdet.errors import CheckpointError
from pcdet.io.atomic import write_bytes
from pcdet.io.rows import read_rows
from pcdet.runtime.ranks import Ranks

_POLL = 5.0  # seconds


def epoch_files(folder: Path) -> dict[int, Path]:
    """Oldest first."""
    matches = (re.fullmatch(r"checkpoint_epoch_(\d+)\.pth", path.name) for path in folder.glob("*.pth"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def note_evaluated(record: Path, epoch: int) -> None:
    _write_epochs(record, evaluated(record) | {epoch})


def forget_evaluated(record: Path, epoch: int) -> None:
    if epoch in (done := evaluated(record)):
        _write_epochs(record, done - {epoch})


def _write_epochs(record: Path, epochs: set[int]) -> None:
    write_bytes(record, "".join(f"{epoch}\n" for epoch in sorted(epochs)).encode())


def evaluated(record: Path) -> set[int]:
    return {int(row.numbers()[0]) for row in read_rows(record)} if record.is_file() else set()


def unevaluated(folder: Path, record: Path, epochs: range, patience: float, ranks: Ranks) -> Iterator[tuple[int, Path]]:
    """Those from the first of `epochs` on that `record` lacks. Each is noted there once the caller asks for the next.

    It ends when the last of `epochs` is done, or when nothing new has come for `patience` seconds.
    """
    deadline, announced = time.monotonic() + patience, False
    while True:
        done, files = evaluated(record), epoch_files(folder)
        due = [(epoch, path) for epoch, path in files.items() if epoch >= epochs.start and epoch not in done]
        is_over = epochs.stop - 1 in done or time.monotonic() >= deadline
        due, is_over = ranks.gather((due, is_over))[0]
        if due:
            yield due[0]
            if ranks.is_main:
                note_evaluated(record, due[0][0])
            deadline, announced = time.monotonic() + patience, False
        elif is_over and not files:
            raise CheckpointError("there is no checkpoint_epoch_<N>.pth here", path=folder, fix="correct --ckpt_dir")
        elif is_over:
            log.info(f"Every checkpoint in {folder} has been evaluated; {record} lists them")
            return
        else:
            if not announced:
                log.info(f"Waiting up to {patience / 60:g} minutes for a new checkpoint in {folder}")
            announced = True
            time.sleep(max(0, min(_POLL, deadline - time.monotonic())))
