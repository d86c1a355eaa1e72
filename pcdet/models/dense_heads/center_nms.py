"""A centre head's NMS: across the classes of each group, or for each class on its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pcdet.errors import ConfigError
from pcdet.models.dense_heads.center_settings import CenterNmsSettings
from pcdet.models.postprocess.selection import Choice, suppress
from pcdet.models.postprocess.settings import NmsSettings, for_each_class

_WHERE = "MODEL.DENSE_HEAD.POST_PROCESSING.NMS_CONFIG"


class _ClassNms(NamedTuple):
    """One class's NMS, among the boxes of its group that score more than `least_score`."""

    group: int
    nms: NmsSettings
    least_score: float | None


class CenterNms:
    """Chooses among the best boxes of each group of classes.

    Args:
        settings: The head's `NMS_CONFIG`.
        class_names: All classes.
        class_groups: Each class's group.
        by_class: Whether each class has its own NMS whatever `NMS_TYPE` says.

    Raises:
        ConfigError: If a list does not have one entry for each class, or the classes share their NMS.
    """

    def __init__(
        self, settings: CenterNmsSettings, class_names: Sequence[str], class_groups: Sequence[int], by_class: bool
    ) -> None:
        is_class_specific = settings.nms_type == "class_specific_nms"
        self._by_class = by_class or is_class_specific
        keys = settings.model_dump(by_alias=True, include={"nms_thresh", "nms_pre_maxsize", "nms_post_maxsize"})
        if not self._by_class and any(isinstance(value, tuple) for value in keys.values()):
            problem = f"{_WHERE} has values for each class, but its NMS runs across the classes"
            raise ConfigError(problem, fix="give single values, or set NMS_TYPE: class_specific_nms")

        least_scores: Sequence[float | None] = [None] * len(class_names)
        if is_class_specific:
            keys["NMS_POST_MAXSIZE"] = keys["NMS_PRE_MAXSIZE"]  # OpenPCDet does not apply it there
            if settings.score_thresh is not None:
                least_scores = for_each_class(settings.score_thresh, class_names, f"{_WHERE}.SCORE_THRESH")
        lists = {key: for_each_class(value, class_names, f"{_WHERE}.{key}") for key, value in keys.items()}
        self._classes = []
        for index, group in enumerate(class_groups):
            nms = NmsSettings.model_validate({key: values[index] for key, values in lists.items()})
            self._classes.append(_ClassNms(group, nms, least_scores[index]))

    def __call__(self, boxes: Tensor, logits: Tensor, labels: Tensor, wanted: Tensor) -> Choice:
        """Run the NMS on K boxes of each group.

        Args:
            boxes: `[B, groups, K, 7 or 9]`.
            logits: `[B, groups, K]`, by which they are ranked.
            labels: `[B, groups, K]`, counted from 1.
            wanted: `[B, groups, K]` bool: the boxes that take part.

        Returns:
            Rows among each frame's `groups * K` boxes: group after group or class after class, and best first in each.
        """
        frames, groups, count = logits.shape
        if not self._by_class:
            kept = suppress(boxes.flatten(0, 1), logits.flatten(0, 1), wanted.flatten(0, 1), self._classes[0].nms)
            first_rows = torch.arange(groups, device=logits.device)[:, None] * count
            rows = kept.rows.unflatten(0, (frames, groups)) + first_rows
            return Choice(rows.flatten(1), kept.is_chosen.unflatten(0, (frames, groups)).flatten(1))

        choices = []
        for label, (group, nms, least_score) in enumerate(self._classes, start=1):
            takes_part = wanted[:, group] & (labels[:, group] == label)
            if least_score is not None:
                takes_part &= logits[:, group].sigmoid() > least_score
            kept = suppress(boxes[:, group], logits[:, group], takes_part, nms)
            choices.append(kept._replace(rows=kept.rows + group * count))
        return Choice(*(torch.cat(parts, dim=1) for parts in zip(*choices, strict=True)))
