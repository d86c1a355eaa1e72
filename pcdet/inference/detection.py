"""Runs a detector on a batch, in parts if the whole does not fit."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from pcdet.models import Batch, Detections, Detector, batch_to_device
from pcdet.models.batch_parts import frame_names, frame_sizes, select_frames
from pcdet.runtime.devices import autocast, device_of, free_memory
from pcdet.runtime.faults import RestartNeeded, examine
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.structures.boxes import FrameBoxes


def detect(
    model: Detector, batch: Batch, report: Callable[[Incident], None], amp_dtype: torch.dtype | None = None
) -> list[Detections | None]:
    """Each frame's detections, on the CPU. A frame is never thinned: one that fails alone is reported and gives None.

    A failing batch is retried once, then halved. Frames do not affect each other in evaluation mode.
    """
    device, size = device_of(model), batch["batch_size"]
    for retried in (False, True):
        try:
            return list(_forward(model, batch, amp_dtype))
        except Exception as error:
            fault = examine(error, device)
            if fault.needs_new_process:
                raise RestartNeeded(fault.detail) from error
            if fault.cause is Cause.BUG:
                raise
        free_memory(device)  # outside the handler, whose traceback holds the activations
        action = Action.RETRY if not retried else Action.SPLIT if size > 1 else Action.NO_DETECTIONS
        report(Incident(fault.cause, action, frame_names(batch), sum(frame_sizes(batch)), fault.detail))
    if size == 1:
        return [None]
    halves = range(size // 2), range(size // 2, size)
    return [found for half in halves for found in detect(model, select_frames(batch, half), report, amp_dtype)]


def as_arrays(found: Detections | None, class_names: Sequence[str]) -> FrameBoxes:
    if found is None:
        return FrameBoxes(np.zeros((0, 7), np.float32), np.zeros(0, str), np.zeros(0, np.float32))
    names = np.array(class_names)[found["pred_labels"].numpy() - 1]
    return FrameBoxes(found["pred_boxes"].numpy(), names, found["pred_scores"].numpy())


@torch.no_grad()
def _forward(model: Detector, batch: Batch, amp_dtype: torch.dtype | None) -> list[Detections]:
    device, unlabelled = device_of(model), batch.copy()
    unlabelled.pop("gt_boxes", None)
    with autocast(device, amp_dtype):
        detections, _ = model(batch_to_device(unlabelled, device))
    return [{key: value.cpu() for key, value in found.items()} for found in detections]  # type: ignore[misc]
