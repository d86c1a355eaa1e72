"""What the command line adds to the config."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunOptions:
    """How one training run is carried out.

    Attributes:
        output: the run's folder.
        command: the words that start the same training afresh, less its output folder.
        seed: of the first weights, and of every sample and step.
        workers: the loader's processes on each rank. With 0 the rank loads its own batches.
        checkpoint: to resume from, instead of the output folder's newest.
        pretrained: a checkpoint whose weights a new run starts from.
        sync_batch_norm: whether BatchNorm takes its statistics over all ranks.
        epochs_between_saves: an epoch's checkpoint is written if its number is a multiple of this.
        seconds_between_saves: the longest stretch of training without a checkpoint.
        kept_checkpoints: how many epochs' checkpoints are kept.
        validate: whether there is any validation, even at the end.
        epochs_between_validations: by default a tenth of the run. 0 validates at the end only.
        last_epochs_validated: how many epochs before the very last are validated in any case.
        steps_between_lines: of progress, where the output is no terminal.
        supervised: whether something will act on this process's death, so that a hang may end it.
        restarted: whether that supervisor has started this process after a death.
    """

    output: Path
    command: tuple[str, ...] = ()
    seed: int = 666
    workers: int = 0
    checkpoint: Path | None = None
    pretrained: Path | None = None
    sync_batch_norm: bool = False
    epochs_between_saves: int = 1
    seconds_between_saves: float = 300
    kept_checkpoints: int = 30
    validate: bool = True
    epochs_between_validations: int | None = None
    last_epochs_validated: int = 0
    steps_between_lines: int = 50
    supervised: bool = False
    restarted: bool = False
