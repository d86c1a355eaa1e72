"""How well anchors fit labels."""

import numpy as np
import torch

from pcdet.models import Layout
from pcdet.models.targets.anchors import AnchorSettings, nearest_anchors, upright_iou
from pcdet.structures.geometry import Array


def best_anchor_ious(boxes: Array, settings: AnchorSettings, layout: Layout) -> Array:
    """For each of `boxes: [N, 7]`, its IoU with the best anchor of the nearest cell, as the assigner measures it."""
    gt_boxes = torch.from_numpy(boxes).float()
    anchors = nearest_anchors(gt_boxes[:, :2], settings, layout)
    return upright_iou(gt_boxes[:, None], anchors).amax(1).numpy()


def fitting_anchor(boxes: Array) -> dict[str, list[list[float]] | list[float]]:
    """The median size and bottom of `boxes: [N, 7]`, rounded, under the keys of a config."""
    size = np.median(boxes[:, 3:6], axis=0)
    bottom = np.median(boxes[:, 2] - boxes[:, 5] / 2)
    rounded_size = [float(f"{side:.3g}") for side in size]
    return {
        "anchor_sizes": [rounded_size],
        "anchor_bottom_heights": [round(float(bottom), 2)],
    }
