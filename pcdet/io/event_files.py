"""Reads a run's curves back from its TensorBoard files."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.structures.geometry import Array

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that
_CHECKSUM_BYTES = 4  # after a record
_LARGEST_OF_SCALARS = 1 << 18  # bytes; a larger record is a picture


def read_curves(folder: Path, tags: Sequence[str]) -> dict[str, Array]:
    """For each tag that has finite values, rows `[N, 2]` of a step and a value.

    As in TensorBoard, a run that was resumed or went back replaces what it had written beyond that step.
    """
    curves: dict[str, dict[int, float]] = {tag: {} for tag in tags}
    for path in sorted(folder.glob("events.out.tfevents.*")):
        for event in _events(path):
            if event.HasField("session_log"):
                curves = {
                    tag: {step: curve[step] for step in curve if step < event.step} for tag, curve in curves.items()
                }
            for value in event.summary.value:
                if value.tag in curves and np.isfinite(value.simple_value):
                    curves[value.tag][event.step] = value.simple_value
    return {tag: np.array(sorted(curve.items())) for tag, curve in curves.items() if curve}


def _events(path: Path) -> Iterator[Any]:
    """Up to where the file breaks off, as that of a killed run may."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto import event_pb2

    with contextlib.suppress(OSError, ValueError, struct.error, DecodeError), path.open("rb") as file:
        while header := file.read(_HEADER.size):
            length, _ = _HEADER.unpack(header)
            if length <= _LARGEST_OF_SCALARS:
                yield event_pb2.Event.FromString(file.read(length))
                length = 0
            file.seek(length + _CHECKSUM_BYTES, 1)
