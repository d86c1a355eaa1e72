"""Runs a detector on a batch, in parts if the whole does not fit."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pcdet.models import Batch, Detections, Detector
from pcdet.models.batch_parts import frame_names, frame_sizes, select_frames
from pcdet.ops.transfers import download
from pcdet.runtime.devices import autocast, device_of, free_memory
from pcdet.runtime.faults import RestartNeeded, examine
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.runtime.prefetch import to_device
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array


def detect(
    model: Detector, batch: Batch, report: Callable[[Incident], None], amp_dtype: torch.dtype | None = None
) -> list[Detections | None]:
    """Find the objects in each frame of a batch.

    A failing batch is retried once, and then halved, which changes no result: frames do not affect each other in
    evaluation mode. A frame is never thinned as it may be in training, since its detections would not be the model's.

    Args:
        model: A detector in evaluation mode.
        batch: The frames, on any device.
        report: Is given an incident for each failure.
        amp_dtype: The type for mixed precision, or None for float32.

    Returns:
        Each frame's detections, on the CPU, or None for a frame that fails alone.

    Raises:
        RestartNeeded: If this process can no longer use the device.
    """
    device = device_of(model)
    batch_size = batch["batch_size"]
    last_resort = Action.SPLIT
    if batch_size == 1:
        last_resort = Action.NO_DETECTIONS

    for action_on_failure in (Action.RETRY, last_resort):
        try:
            return list(_forward(model, batch, amp_dtype))
        except Exception as error:
            fault = examine(error, device)
            if fault.needs_new_process:
                raise RestartNeeded(fault.detail) from error
            if fault.cause is Cause.BUG:
                raise
        free_memory(device)  # outside the handler, whose traceback holds the activations
        report(Incident(fault.cause, action_on_failure, frame_names(batch), sum(frame_sizes(batch)), fault.detail))

    if batch_size == 1:
        return [None]
    middle = batch_size // 2
    first_half = detect(model, select_frames(batch, range(middle)), report, amp_dtype)
    second_half = detect(model, select_frames(batch, range(middle, batch_size)), report, amp_dtype)
    return first_half + second_half


@torch.no_grad()
def _forward(model: Detector, batch: Batch, amp_dtype: torch.dtype | None) -> list[Detections]:
    device = device_of(model)
    unlabelled = to_device(batch, device)
    unlabelled.pop("gt_boxes", None)  # or the model would count recalls
    with autocast(device, amp_dtype):
        frames, _ = model(unlabelled)

    tables = cast(list[dict[str, Tensor]], frames)
    on_cpu = iter(download([values for table in tables for values in table.values()]))
    return [cast(Detections, {key: next(on_cpu) for key in table}) for table in tables]


def as_boxes(detections: Detections | None, class_names: Sequence[str]) -> Boxes[Array]:
    """One frame's result from `detect` as arrays, with `names` and `scores`. None gives no boxes."""
    if detections is None:
        return Boxes(np.zeros((0, 7), np.float32), names=np.zeros(0, str), scores=np.zeros(0, np.float32))
    names = np.array(class_names)[detections["pred_labels"].numpy() - 1]
    return Boxes(detections["pred_boxes"].numpy(), names=names, scores=detections["pred_scores"].numpy())
