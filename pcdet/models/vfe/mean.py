"""The simplest voxel encoder, which has no weights."""

import torch

from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layout import Layout


@register("VFE")
class MeanVFE(Component):
    """Describes each voxel by the mean of its points, which is enough where voxels are a few centimetres wide.

    It reads `voxels`, `[V, points per voxel, C]`, and gives `voxel_features`, `[V, C]`.
    """

    class Settings(config.Settings):
        """The keys of MeanVFE."""

        max_of_last: bool = False
        """Take the maximum of the last feature instead of its mean. This suits a positive tag, such as the one that
        tells real points from virtual ones."""

    needs = ("voxels", "voxel_num_points")
    gives = ("voxel_features",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout.needing_voxels("MeanVFE"))
        self.settings = settings

    def forward(self, batch: Batch) -> Batch:
        voxels = batch["voxels"]
        counts = batch["voxel_num_points"].clamp(min=1)
        features = voxels.sum(1) / counts[:, None]  # the padding is zeros
        if self.settings.max_of_last:
            features = torch.cat([features[:, :-1], voxels[..., -1:].amax(1)], dim=1)
        batch["voxel_features"] = features
        return batch
