import torch

from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import Component, Layout, register


@register("VFE")
class MeanVFE(Component):
    """The mean of each voxel's points."""

    class Settings(config.Settings):
        max_of_last: bool = False  # for a positive tag in the last feature

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout.needing_voxels("MeanVFE"))
        self.settings = settings

    def forward(self, batch: Batch) -> Batch:
        means = batch["voxels"].sum(1) / batch["voxel_num_points"].clamp(min=1)[:, None]
        if self.settings.max_of_last:
            means = torch.cat([means[:, :-1], batch["voxels"][..., -1:].amax(1)], dim=1)
        batch["voxel_features"] = means
        return batch
