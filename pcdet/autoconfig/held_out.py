"""Divides a folder's labelled frames into training and validation."""

import re
from typing import Any, NamedTuple

import numpy as np

from pcdet.console import log
from pcdet.datasets.custom.project import Frame, Project
from pcdet.datasets.custom.splits import Span, list_file, split_frames
from pcdet.structures.geometry import Array

_VALIDATION_FOLDER = re.compile(r"(^|/)(val|valid|validation|test|testing)/", re.IGNORECASE)
_FRAMES_FOR_TWO_STRETCHES = 100
_MAX_HELD_OUT_SHARE = 0.4  # that whole recordings may take


class Split(NamedTuple):
    """The keys of DATA_CONFIG that state a split, and the frames that it trains on."""

    config_keys: dict[str, Any]
    training_frames: list[Frame]


def choose_split(project: Project) -> Split:
    """The folder's own lists of frames if it has them, and otherwise about a fifth held out."""
    if list_file(project.root, "train").is_file() and list_file(project.root, "val").is_file():
        listed = split_frames(project, "train", None)
        return Split({}, [frame for frame in listed if frame.labels is not None])
    if len(project.labelled) == 1:
        log.warning("Only one scan is labelled, so it is validated on too. Its AP will say nothing about new scans.")
        return Split({"DATA_SPLIT": {"train": "all", "test": "all"}}, project.labelled)
    spans = held_out_spans([frame.frame_id for frame in project.labelled])
    return Split({"HELD_OUT": spans}, split_frames(project, "train", spans))


def held_out_spans(frame_ids: list[str]) -> list[Span]:
    """The first and last frame of each stretch that validates.

    Neighbouring frames are nearly copies, so whole stretches are held out: folders that are named for validation, or
    else recordings if there are enough, or else parts of the sequence.
    """
    is_held_out = np.array([_VALIDATION_FOLDER.search(frame_id) is not None for frame_id in frame_ids])
    if is_held_out.all() or not is_held_out.any():
        is_held_out = _every_fifth_recording(frame_ids)
        if not is_held_out.any() or is_held_out.mean() >= _MAX_HELD_OUT_SHARE:
            is_held_out = _fifth_of_the_sequence(len(frame_ids))

    edges = np.flatnonzero(np.diff(is_held_out, prepend=False, append=False))
    return [(frame_ids[first], frame_ids[end - 1]) for first, end in edges.reshape(-1, 2)]


def _every_fifth_recording(frame_ids: list[str]) -> Array:
    """`[frames]` bool. A recording is a folder of scans."""
    recordings = [frame_id.rpartition("/")[0] for frame_id in frame_ids]
    distinct = list(dict.fromkeys(recordings))
    return np.isin(recordings, distinct[4::5])


def _fifth_of_the_sequence(num_frames: int) -> Array:
    """`[frames]` bool: the last fifth, or of a long sequence a tenth in the middle and a tenth at the end."""
    progress = (np.arange(num_frames) + 1) / num_frames
    if num_frames < _FRAMES_FOR_TWO_STRETCHES:
        return progress > 0.8
    in_the_middle = (progress > 0.4) & (progress <= 0.5)
    return in_the_middle | (progress > 0.9)
