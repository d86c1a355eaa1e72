"""TensorBoard. Its own writer ends for good, with a traceback, when the disk is full; so the file is written here."""

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from pcdet.streams import GrowingFile

_SECONDS_BETWEEN_FLUSHES = 10


class TensorBoardLogger:
    """Writes curves and pictures to a new event file. While the disk is full, they wait in memory.

    Args:
        folder: where the file goes. With None, as on all ranks but the main one, nothing is written.
        first_step: where a resumed run goes on. TensorBoard then drops what earlier files have beyond it.
    """

    def __init__(self, folder: Path | None, first_step: int | None = None) -> None:
        self._records = None
        self._flushed_at = time.monotonic()
        if folder is None:
            return
        name = f"events.out.tfevents.{time.time():.6f}"  # TensorBoard reads the files in the order of their names
        self._records = RecordWriter(GrowingFile(folder / name))
        self._write_event(file_version="brain.Event:2")
        if first_step is not None:
            self.go_back(first_step)
        self._records.flush()

    def go_back(self, step: int) -> None:
        """What is added after `step` from now on replaces what was there."""
        self._write_event(step=step + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def add(self, values: Mapping[str, float], step: int) -> None:
        """Add a point to the curve of each name."""
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write_event(step=step, summary=summary_pb2.Summary(value=scalars))

    def add_pictures(self, folder: Path, step: int) -> None:
        """Add the PNG files of a validation."""
        for path in sorted(folder.glob("*.png")):
            content = path.read_bytes()
            width, height = Image.open(io.BytesIO(content)).size
            image = {"width": width, "height": height, "encoded_image_string": content}
            picture = {"tag": f"val/{path.stem}", "image": image}
            self._write_event(step=step, summary=summary_pb2.Summary(value=[picture]))

    def flush(self) -> None:
        """Write what is still waiting."""
        if self._records is not None:
            self._records.flush()

    def close(self) -> None:
        """The file is not held open, so this only flushes."""
        self.flush()

    def _write_event(self, **fields: Any) -> None:
        if self._records is None:
            return
        event = event_pb2.Event(wall_time=time.time(), **fields)
        self._records.write(event.SerializeToString())
        if time.monotonic() - self._flushed_at >= _SECONDS_BETWEEN_FLUSHES:
            self._flushed_at = time.monotonic()
            self._records.flush()
