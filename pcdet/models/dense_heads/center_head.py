"""The centre head on a dense bird's-eye map."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from pcdet.models.batch import Batch
from pcdet.models.component import register
from pcdet.models.dense_heads.center_base import CenterHeadBase, CenterPredictions, CenterTargets
from pcdet.models.layers.blocks import dense_block
from pcdet.models.layout import Layout
from pcdet.models.targets.centers import Centers


@register("DENSE_HEAD")
class CenterHead(CenterHeadBase):
    """Detects objects as the peaks of a heatmap (CenterPoint; Yin, Zhou and Krähenbühl, 2021).

    The cell that holds an object's centre learns its class and its box. A point has no size and no heading, so there
    are no anchors to fit to the data, and turned objects are found as well as straight ones.

    It reads `spatial_features_2d`, `[B, C, y, x]`, and predicts `[B * y * x, channels]` for each branch.
    """

    class Settings(CenterHeadBase.Settings):
        """The keys of `CenterHead`."""

        shared_conv_channel: PositiveInt = 64
        """The channels of the convolution that all branches share, and of their hidden layers."""

    needs = ("spatial_features_2d",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        width = settings.shared_conv_channel

        def hidden_block(in_channels: int) -> nn.Sequential:
            conv = nn.Conv2d(in_channels, width, 3, padding=1, bias=settings.use_bias_before_norm)
            return nn.Sequential(*dense_block(conv, settings.norm))

        def branch_layers(out_channels: int, layers: int) -> nn.Sequential:
            hidden = [hidden_block(width) for _ in range(layers - 1)]
            return nn.Sequential(*hidden, nn.Conv2d(width, out_channels, 3, padding=1))

        self.shared_conv = hidden_block(layout.channels)
        self.build_heads(branch_layers)

    def forward(self, batch: Batch) -> CenterPredictions:
        """Run the branches on every cell. The sites are ordered by frame, y and x."""
        features = self.shared_conv(batch["spatial_features_2d"])
        frames, _, height, width = features.shape
        rows = torch.arange(frames * height * width, device=features.device)
        sites = torch.stack([rows // (height * width), rows % width, rows // width % height], dim=1)
        return CenterPredictions(frames, sites, self.run_branches(lambda layers: _as_rows(layers(features))))

    def targets(self, centers: Centers, sites: Tensor) -> CenterTargets:
        """An object's Gaussian is centred on the cell that holds it, and that cell predicts its box."""
        width, height = self.layout.map_size
        x, y = centers.cells.unbind(-1)
        frames = torch.arange(len(x), device=x.device)[:, None]
        heatmap = centers.heatmap(len(self.layout.class_names), height, width)
        return CenterTargets(_as_rows(heatmap), rows=(frames * height + y) * width + x)

    def logits_by_frame(self, logits: Tensor, predictions: CenterPredictions) -> tuple[Tensor, Tensor]:
        """Every frame has equally many sites, so each gets just its own."""
        by_frame = logits.unflatten(0, (predictions.batch_size, -1))
        first_rows = torch.arange(0, len(logits), by_frame.shape[1], device=logits.device)
        return by_frame, first_rows[:, None]

    def boxes_by_frame(self, boxes: Tensor, predictions: CenterPredictions) -> Tensor:
        """Each frame has its own cells."""
        return boxes.unflatten(0, (predictions.batch_size, -1))


def _as_rows(maps: Tensor) -> Tensor:
    """`[B, C, y, x]` -> `[B * y * x, C]`."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)
