"""Whatever their names say, these run on the device of their arguments. The margins are OpenPCDet's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcdet.ops import points_in_boxes


def points_in_boxes_cpu(points: Any, boxes: Any) -> Any:
    """int32 `[boxes, points]` of 0 and 1; an array if `points` is one."""
    inside = points_in_boxes(torch.as_tensor(points), torch.as_tensor(boxes), margin=1e-2).int()
    return inside.numpy() if isinstance(points, np.ndarray) else inside


def points_in_boxes_gpu(points: Tensor, boxes: Tensor) -> Tensor:
    """`points: [B, N, 3]` and `boxes: [B, M, 7]` -> int32 `[B, N]`: the first box that holds each point, or -1."""
    masks = [points_in_boxes(*frame, margin=1e-5) for frame in zip(points, boxes, strict=True)]
    first = torch.nn.functional.pad(torch.stack(masks).to(torch.uint8), (0, 0, 0, 1), value=1).argmax(1)
    return first.where(first < boxes.shape[1], -1).int()
