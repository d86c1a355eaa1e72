"""TensorBoard."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from pcdet.console import log


class Board:
    """Writes nothing if `folder` is None. A full disk ends the curves, not the run."""

    def __init__(self, folder: Path | None, first_step: int | None = None) -> None:
        self._writer = None
        if folder is not None:
            from torch.utils.tensorboard import SummaryWriter  # slow to import

            # The steps that a restart repeats replace those written before it.
            purged = None if first_step is None else first_step + 1
            self._writer = SummaryWriter(str(folder), purge_step=purged, max_queue=1000, flush_secs=10)

    def add(self, values: Mapping[str, float], step: int) -> None:
        try:
            for name, value in values.items() if self._writer else ():
                self._writer.add_scalar(name, value, step)  # type: ignore[union-attr]
        except OSError as error:
            self._give_up(error)

    def add_pictures(self, folder: Path, step: int) -> None:
        """The PNG files of a validation."""
        try:
            for path in sorted(folder.glob("*.png")) if self._writer else ():
                with Image.open(path) as picture:
                    pixels = np.asarray(picture.convert("RGB"))
                self._writer.add_image(f"val/{path.stem}", pixels, step, dataformats="HWC")  # type: ignore[union-attr]
        except OSError as error:
            self._give_up(error)

    def close(self) -> None:
        try:
            if self._writer:
                self._writer.close()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        log.warning(f"TensorBoard's file cannot be written ({error.strerror}), so its curves end here")
        self._writer = None
