"""What the command line adds to the config."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunOptions:
    output: Path
    command: tuple[str, ...] = ()  # the words that start the same training afresh, less its output folder
    seed: int = 666
    workers: int = 0
    checkpoint: Path | None = None  # to resume from, instead of the output folder's newest
    pretrained: Path | None = None
    sync_batch_norm: bool = False
    epochs_between_saves: int = 1
    seconds_between_saves: float = 300
    kept_checkpoints: int = 30
    validate: bool = True
    epochs_between_validations: int | None = None  # by default a tenth of the run; 0 validates at the end only
    last_epochs_validated: int = 0  # beside the very last
    steps_between_lines: int = 50
    supervised: bool = False  # something will act on this process's death, so a hang may end it
    restarted: bool = False  # by that supervisor
