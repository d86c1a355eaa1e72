"""The checkpoints that `--eval_all` goes through, as a training run saves them.

A record file lists the epochs that have been evaluated, one on each line, so that an evaluation can be stopped and
taken up again. Validation during training keeps the same kind of record.
"""

import re
import time
from collections.abc import Iterator
from pathlib import Path

from pcdet.console import log
from pcdet.errors import CheckpointError
from pcdet.io.atomic import write_bytes
from pcdet.io.rows import read_rows
from pcdet.runtime.ranks import Ranks

_POLL_SECONDS = 5.0


def epoch_files(folder: Path) -> dict[int, Path]:
    """The folder's `checkpoint_epoch_<N>.pth` files by epoch, oldest first."""
    files = []
    for path in folder.glob("*.pth"):
        match = re.fullmatch(r"checkpoint_epoch_(\d+)\.pth", path.name)
        if match:
            files.append((int(match[1]), path))
    return dict(sorted(files))


def evaluated(record: Path) -> set[int]:
    """The epochs in the record, which need not exist."""
    if not record.is_file():
        return set()
    return {int(row.numbers()[0]) for row in read_rows(record)}


def note_evaluated(record: Path, epoch: int) -> None:
    """Add an epoch to the record."""
    _write_record(record, evaluated(record) | {epoch})


def forget_evaluated(record: Path, epoch: int) -> None:
    """Take an epoch out of the record, if it is there."""
    epochs = evaluated(record)
    if epoch in epochs:
        _write_record(record, epochs - {epoch})


def _write_record(record: Path, epochs: set[int]) -> None:
    text = "".join(f"{epoch}\n" for epoch in sorted(epochs))
    write_bytes(record, text.encode())


def unevaluated(folder: Path, record: Path, epochs: range, patience: float, ranks: Ranks) -> Iterator[tuple[int, Path]]:
    """Give each checkpoint that the record lacks, and wait for those still to come. Call it on every rank.

    Args:
        folder: Where the run saves its checkpoints.
        record: The record file. An epoch is added to it once the caller asks for the next.
        epochs: Checkpoints before the first are passed over, and none is waited for once the last is done.
        patience: How many seconds to wait for a new checkpoint.
        ranks: All follow what the main rank sees.

    Yields:
        The epoch and its file, oldest first.

    Raises:
        CheckpointError: If the wait ends and the folder has no checkpoint at all.
    """
    deadline = time.monotonic() + patience
    wait_is_announced = False
    while True:
        done = evaluated(record)
        files = epoch_files(folder)
        due = [(epoch, path) for epoch, path in files.items() if epoch >= epochs.start and epoch not in done]
        is_over = epochs.stop - 1 in done or time.monotonic() >= deadline
        due, is_over = ranks.gather((due, is_over))[0]

        if due:
            epoch, path = due[0]
            yield epoch, path
            if ranks.is_main:
                note_evaluated(record, epoch)
            deadline = time.monotonic() + patience
            wait_is_announced = False
        elif is_over and not files:
            raise CheckpointError("there is no checkpoint_epoch_<N>.pth here", path=folder, fix="correct --ckpt_dir")
        elif is_over:
            log.info(f"Every checkpoint in {folder} has been evaluated; {record} lists them")
            return
        else:
            if not wait_is_announced:
                log.info(f"Waiting up to {patience / 60:g} minutes for a new checkpoint in {folder}")
                wait_is_announced = True
            seconds_left = deadline - time.monotonic()
            time.sleep(max(0, min(_POLL_SECONDS, seconds_left)))
