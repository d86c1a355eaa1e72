"""How well anchors fit labels."""

import numpy as np
import torch

from pcdet.models import Layout
from pcdet.models.targets.anchors import AnchorSettings, nearest_anchors, upright_iou
from pcdet.structures.geometry import Array


def best_overlaps(boxes: Array, settings: AnchorSettings, layout: Layout) -> Array:
    """For each of `boxes: [N, 7]`, its IoU with the best anchor of the nearest cell, as matching measures it."""
    labels = torch.from_numpy(boxes).float()
    return upright_iou(labels[:, None], nearest_anchors(labels[:, :2], settings, layout)).amax(1).numpy()


def fitting_anchor(boxes: Array) -> dict[str, list[list[float]] | list[float]]:
    """The median size and bottom, under the keys of a config."""
    size, bottom = np.median(boxes[:, 3:6], axis=0), np.median(boxes[:, 2] - boxes[:, 5] / 2)
    return {
        "anchor_sizes": [[float(f"{value:.3g}") for value in size]],
        "anchor_bottom_heights": [round(float(bottom), 2)],
    }
