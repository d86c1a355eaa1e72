"""Counts the labelled boxes that a stage found, whatever class it took them for."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pcdet.models.postprocess.settings import PostProcessingSettings
from pcdet.ops import boxes_iou_3d


def count_recalled(
    boxes: Sequence[Tensor], gt_boxes: Sequence[Tensor], settings: PostProcessingSettings, stage: str = "rcnn"
) -> dict[str, int]:
    """Count the labels, and those that a box of any class overlaps by more than each 3D IoU.

    Args:
        boxes: For each frame, the `[N, 7 or more]` boxes that were found.
        gt_boxes: For each frame, `[M, 7 or more]` labels. They may be padded with rows of zeros.
        settings: Has the IoU thresholds.
        stage: The prefix of the counts' names.

    Returns:
        The number of labels as `gt`, and the number recalled as `<stage>_<threshold>`.
    """
    best_in_frames = []
    for frame_gt_boxes, frame_boxes in zip(gt_boxes, boxes, strict=True):
        iou = boxes_iou_3d(frame_gt_boxes, frame_boxes)
        best_in_frames.append(functional.pad(iou, (0, 1)).amax(1))  # the zero serves a frame without boxes
    best_iou = torch.cat(best_in_frames)

    is_label = torch.cat(list(gt_boxes))[:, 3] > 0
    counts = {"gt": is_label.sum()}
    for threshold in settings.recall_thresh_list:
        counts[f"{stage}_{threshold}"] = (best_iou > threshold).sum()
    on_host = torch.stack(list(counts.values())).tolist()  # one host read for all
    return dict(zip(counts, on_host, strict=True))
