from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from pcdet import sparse
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Layout, register
from pcdet.models.dense_heads.center_head import CenterHeads, CenterPredictions, CenterTargets
from pcdet.models.layers.blocks import HEAD_NORM, sparse_block
from pcdet.models.targets.centers import Centers


@register("DENSE_HEAD")
class VoxelNeXtHead(CenterHeads):
    """Chen et al., 2023: the centre head on a sparse map. The active site nearest to an object predicts it."""

    class Settings(CenterHeads.Settings):
        input_features: PositiveInt | None = None  # these two are worked out if absent, and checked if present
        shared_conv_channel: PositiveInt | None = None
        kernel_size_head: PositiveInt = 3
        double_flip: bool = False
        iou_branch: Literal[False] = False

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        width, bounds = layout.channels, layout.grid.point_range
        if {settings.input_features, settings.shared_conv_channel} - {None, width}:
            problem = f"MODEL.DENSE_HEAD: INPUT_FEATURES and SHARED_CONV_CHANNEL must be the backbone's {width}"
            raise ConfigError(problem, fix="remove both keys")
        if settings.double_flip:
            if (bounds[0], bounds[1]) != (-bounds[3], -bounds[4]):
                problem = "MODEL.DENSE_HEAD.DOUBLE_FLIP needs a range that is symmetric about the sensor in x and y"
                raise ConfigError(problem, fix="change POINT_CLOUD_RANGE, or turn the flips off")
            self.mirrors = ((1, -1), (-1, 1), (-1, -1))

        def hidden() -> nn.Module:
            conv = sparse.SubMConv2d(width, width, settings.kernel_size_head, bias=settings.use_bias_before_norm)
            return sparse_block(conv, HEAD_NORM)

        def stack(channels: int, layers: int) -> nn.Module:
            return sparse.SparseSequential(
                *(hidden() for _ in range(layers - 1)), sparse.SubMConv2d(width, channels, 1)
            )

        self.build_heads(stack)

    def forward(self, batch: Batch) -> CenterPredictions:
        x = batch["encoded_spconv_tensor"]
        frame, row, column = x.indices.long().unbind(1)
        return self.predict(lambda branch: branch(x).features, torch.stack([frame, column, row], dim=1), x.batch_size)

    def targets(self, centers: Centers, sites: Tensor) -> CenterTargets:
        """The heat is the larger of two whole Gaussians: one around the object, and one around its site."""
        frame, xy, count = sites[:, 0], sites[:, 1:], len(sites)

        def squared_distances(points: Tensor) -> Tensor:
            """From each site to the `points: [B, M, 2]` of its frame: `[R, M]`."""
            return (points[..., 0][frame] - xy[:, :1]) ** 2 + (points[..., 1][frame] - xy[:, 1:]) ** 2

        def least_in_frame(values: Tensor, otherwise: float) -> Tensor:
            least = values.new_full(centers.used.shape, otherwise)
            return least.scatter_reduce_(0, frame[:, None].expand_as(values), values, "amin")

        to_object = squared_distances(centers.positions)
        is_nearest = to_object == least_in_frame(to_object, torch.inf)[frame]
        rows = least_in_frame(torch.arange(count, device=xy.device)[:, None].where(is_nearest, count), count)
        nearer = to_object.minimum(squared_distances(nn.functional.pad(xy, (0, 0, 0, 1))[rows]))
        gaussians = (-nearer / (2 * centers.variances[frame])).exp() * centers.used[frame]
        heat = gaussians.new_zeros(count, len(self.layout.class_names))
        return CenterTargets(heat.scatter_reduce_(1, centers.classes[frame], gaussians, "amax"), rows)

    def merge_mirrored(self, own: CenterPredictions, mirrored: Sequence[CenterPredictions]) -> CenterPredictions:
        """Rows that land on one cell are averaged: scores after the sigmoid, and sizes after the exponential."""
        (width, height), sites, values = self.layout.map_size, [], []
        for (sx, sy), copy in zip(((1, 1), *self.mirrors), (own, *mirrored), strict=True):
            # Cell i goes to N - i, not N - 1 - i, because its offset is counted from its lower corner.
            origin = copy.sites.new_tensor([0, width * (sx < 0), height * (sy < 0)])
            sites.append(origin + copy.sites * copy.sites.new_tensor([1, sx, sy]))
            signs = copy.codes[0].new_tensor([sx, sy, 1, 1, 1, 1, sx, sy, sx, sy][: len(self.code_weights)])
            codes = [_with_sizes(codes * signs, codes[:, 3:6].exp()) for codes in copy.codes]
            values.append(torch.cat([*(logits.sigmoid() for logits in copy.logits), *codes], dim=1))
        merged = sparse.SparseConvTensor(torch.cat(values), torch.cat(sites), (width + 1, height + 1), own.batch_size)
        merged = merged.coalesce("mean")
        parts = merged.features.split([part.shape[1] for part in (*own.logits, *own.codes)], dim=1)
        logits = [scores.logit() for scores in parts[: len(own.logits)]]
        codes = [_with_sizes(codes, codes[:, 3:6].log()) for codes in parts[len(own.logits) :]]
        return CenterPredictions(own.batch_size, merged.indices.long(), logits, codes)


def _with_sizes(codes: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([codes[:, :3], sizes, codes[:, 6:]], dim=1)
