"""The points that carry `point_features`: keypoints, the centres of voxels, or the scan's own points."""

from typing import NamedTuple

import torch
from torch import Tensor

from pcdet.models.batch import Batch
from pcdet.models.layout import Layout
from pcdet.ops.neighbours import frame_starts


class PointRows(NamedTuple):
    """The N points of B frames, frame after frame.

    Attributes:
        xyz: `[N, 3]`, in metres.
        frames: `[N]` int64, each point's frame.
        batch_size: B.
    """

    xyz: Tensor
    frames: Tensor
    batch_size: int

    @classmethod
    def of_rows(cls, rows: Tensor, batch_size: int) -> "PointRows":
        """From `[N, 4 or more]`: the frame, x, y and z, as in a batch's `points` and `point_coords`."""
        return cls(rows[:, 1:4].contiguous(), rows[:, 0].long(), batch_size)

    @classmethod
    def of_frames(cls, xyz: Tensor) -> "PointRows":
        """From `[B, K, 3]`, where every frame has equally many."""
        batch_size, count, _ = xyz.shape
        frames = torch.arange(batch_size * count, device=xyz.device) // count
        return cls(xyz.flatten(0, 1), frames, batch_size)

    @classmethod
    def of_batch(cls, batch: Batch, layout: Layout) -> "PointRows":
        """The points of a batch's `point_features`, for a component that was built from `layout`."""
        if layout.point_key == "keypoints":
            return cls.of_frames(batch["keypoints"])
        return cls.of_rows(batch["point_coords"], batch["batch_size"])

    @property
    def starts(self) -> Tensor:
        """`[B + 1]` int64: each frame's first row, and then N."""
        return frame_starts(self.frames, self.batch_size)

    @property
    def coords(self) -> Tensor:
        """`[N, 4]`, for a batch's `point_coords`."""
        return torch.cat([self.frames[:, None].to(self.xyz.dtype), self.xyz], dim=1)
