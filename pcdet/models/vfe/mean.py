from pcdet.config.settings import Settings
from pcdet.models.batch import Batch
from pcdet.models.component import Component, Layout, register


@register("VFE")
class MeanVFE(Component):
    """The mean of each voxel's points."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout.needing_voxels("MeanVFE"))

    def forward(self, batch: Batch) -> Batch:
        batch["voxel_features"] = batch["voxels"].sum(1) / batch["voxel_num_points"].clamp(min=1)[:, None]
        return batch
