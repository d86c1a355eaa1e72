"""Checks what a head returns, where the mistake is made.

Left alone, a loss of a wrong shape would be blamed on the frames, and transposed logits would merely score AP 0.
Only shapes are read, so nothing here waits for a device.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor

from pcdet.errors import ConfigError
from pcdet.models.postprocess.selection import Candidates, Detections

Decoded = TypeVar("Decoded", bound=Candidates | list[Detections])


def checked_losses(losses: Any, head: str) -> dict[str, Tensor]:
    """Return a head's loss terms, each as a tensor without dimensions.

    Args:
        losses: What its `losses` returned.
        head: What messages call it.

    Raises:
        ConfigError: If there is no term, or one is not a single number in a tensor.
    """
    if not isinstance(losses, Mapping) or not losses:
        raise ConfigError(f"{head} gave no loss terms", fix='return a dict from `losses`, such as {"box_loss": loss}')
    for name, term in losses.items():
        if not isinstance(term, Tensor) or term.numel() != 1:
            problem = f"{head} gave {_describe(term)} as its loss term {name}"
            raise ConfigError(problem, fix="return a tensor with one number, which is the mean over the frames")
    return {name: term.squeeze() for name, term in losses.items()}


def checked_boxes(decoded: Decoded, head: str, classes: int) -> Decoded:
    """Return a head's boxes as they are, if their shapes fit together.

    Args:
        decoded: Its candidates, or each frame's detections.
        head: What messages call it.
        classes: How many the model has. A head may have fewer logits, such as one for any object.

    Raises:
        ConfigError: If they are of another type or shape.
    """
    if isinstance(decoded, list):
        return decoded
    fix = f"return Candidates(boxes, logits), of shapes [B, N, 7 or 9] and [B, N, {classes}]"
    if not isinstance(decoded, Candidates):
        raise ConfigError(f"{head} decoded its boxes as {_describe(decoded)}", fix=fix)
    if not _shapes_fit(decoded, classes):
        problem = f"{head} decoded boxes as {_describe(decoded.boxes)}, and logits as {_describe(decoded.logits)}"
        raise ConfigError(problem, fix=fix)
    return decoded


def _shapes_fit(candidates: Candidates, classes: int) -> bool:
    boxes, logits = candidates
    if boxes.ndim != 3 or logits.ndim != 3:
        return False
    has_logits_for_each_box = boxes.shape[:2] == logits.shape[:2]
    return has_logits_for_each_box and boxes.shape[2] >= 7 and logits.shape[2] <= classes


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
