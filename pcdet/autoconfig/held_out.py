"""Divides a folder's labelled frames into training and validation."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pcdet.autoconfig.scan_sample import labels_of
from pcdet.checks.findings.labels import FEW_FRAMES
from pcdet.console import log
from pcdet.datasets.custom.project import Frame, Project
from pcdet.datasets.custom.splits import Span, frames_of_info_file, list_file, split_frames
from pcdet.io.labels.boxes import name_key
from pcdet.structures.geometry import Array

_VALIDATION_FOLDER = re.compile(r"(^|/)(val|valid|validation|test|testing)/", re.IGNORECASE)
_TRIED_FRAMES = 20  # on their own, to stand for a class in validation
_FRAMES_FOR_TWO_STRETCHES = 100
_MAX_HELD_OUT_SHARE = 0.4  # that whole recordings may take


class Split(NamedTuple):
    """The keys of DATA_CONFIG that state a split, and the frames that it trains on."""

    config_keys: dict[str, Any]
    training_frames: list[Frame]


def choose_split(project: Project) -> Split:
    """The folder's own lists of frames if it has them, and otherwise about a fifth held out."""
    if all(list_file(project.root, name).is_file() or frames_of_info_file(project, name) for name in ("train", "val")):
        listed = split_frames(project, "train", None)
        return Split({}, [frame for frame in listed if frame.labels is not None])
    if len(project.labelled) == 1:
        log.info("Only one scan is labelled, so it is validated on too. Its AP will say nothing about new scans.")
        return Split({"DATA_SPLIT": {"train": "all", "test": "all"}}, project.labelled)
    if len(project.labelled) < FEW_FRAMES:
        log.info(f"Only {len(project.labelled)} scans are labelled: enough to try things out, but AP will say little.")
    classes = [set(map(name_key, labels_of(frame).names.tolist())) for frame in project.labelled]
    spans = held_out_spans([frame.frame_id for frame in project.labelled], classes)
    return Split({"HELD_OUT": spans}, split_frames(project, "train", spans))


def held_out_spans(frame_ids: list[str], classes: Sequence[set[str]] = ()) -> list[Span]:
    """The first and last frame of each stretch that validates.

    Neighbouring frames are nearly copies, so whole stretches are held out: folders that are named for validation, or
    else recordings if there are enough, or else parts of the sequence.

    Args:
        frame_ids: The labelled frames, in order.
        classes: Those in each frame. Unless folders decide the split, each class is on both sides where it can be.
    """
    is_held_out = np.array([_VALIDATION_FOLDER.search(frame_id) is not None for frame_id in frame_ids])
    if is_held_out.all() or not is_held_out.any():
        is_held_out = _every_fifth_recording(frame_ids)
        if not is_held_out.any() or is_held_out.mean() >= _MAX_HELD_OUT_SHARE:
            is_held_out = _fifth_of_the_sequence(len(frame_ids))
        is_held_out = _with_each_class_on_both_sides(is_held_out, classes)

    edges = np.flatnonzero(np.diff(is_held_out, prepend=False, append=False))
    return [(frame_ids[first], frame_ids[end - 1]) for first, end in edges.reshape(-1, 2)]


def _with_each_class_on_both_sides(is_held_out: Array, classes: Sequence[set[str]]) -> Array:
    """Move frames for the rarest class first. A move is made only if it leaves the split better than it was."""
    names = sorted(set().union(*classes))
    if not names:
        return is_held_out
    has_class = np.array([[name in frame for frame in classes] for name in names], bool)  # [classes, frames]
    rarity = (has_class / has_class.sum(axis=1, keepdims=True)).max(axis=0)
    most_ordinary_frame = np.flatnonzero(rarity == rarity.min())[-1]

    def quality(held_out: Array) -> tuple[bool, int, int]:
        """Being trained matters more to a class than being scored."""
        trained = (has_class & ~held_out).any(axis=1)
        scored = (has_class & held_out).any(axis=1)
        return bool(held_out.any()), int(trained.sum()), int((trained & scored).sum())

    for row in sorted(has_class, key=np.count_nonzero):
        if is_held_out[row].any() and not is_held_out[row].all():
            continue
        frames = np.flatnonzero(row)
        share = max(1, len(frames) // 5)
        options = [is_held_out]
        for stretch in (frames[-share:], frames[:share], *frames[:_TRIED_FRAMES, None], frames[:0]):
            option = is_held_out & ~row
            option[stretch] = True
            if not option.any():  # the class had all the held-out frames, so another takes their place
                option[most_ordinary_frame] = True
            options.append(option)
        is_held_out = max(options, key=quality)
    return is_held_out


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
