"""Voxel encoders that group the points themselves, with no cap on the voxels or on their points."""

from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layout import Layout
from pcdet.models.vfe.pillar_groups import ListedPillars, Pillars, sort_into_cells
from pcdet.models.vfe.pillars import PillarEncoder


@register("VFE")
class DynMeanVFE(Component):
    """Describes each voxel by the mean of all its points.

    It reads `points`, `[P, 1 + C]`, and gives `voxel_features`, `[V, C]`. Finding V reads the device once.
    """

    needs = ("points",)
    gives = ("voxel_features", "voxel_coords")

    def __init__(self, settings: config.Settings, layout: Layout) -> None:
        super().__init__(layout.needing_grid("DynMeanVFE"))

    def forward(self, batch: Batch) -> Batch:
        voxels = ListedPillars(sort_into_cells(batch["points"], self.layout.grid, axes=3))
        batch["voxel_features"] = voxels.mean(voxels.points)
        batch["voxel_coords"] = voxels.coords
        return batch


@register("VFE")
class DynamicVoxelVFE(PillarEncoder):
    """The dynamic pillar encoder, on voxels: a small PointNet over all the points of each (DSVT; Wang et al., 2023).

    It reads `points`, `[P, 1 + C]`, and gives `voxel_features`, `[V, channels]`. Finding V reads the device once.
    """

    needs = ("points",)
    gives = ("voxel_features", "voxel_coords", "pillar_features")

    def __init__(self, settings: PillarEncoder.Settings, layout: Layout) -> None:
        super().__init__(settings, layout.needing_grid("DynamicVoxelVFE"))

    def group(self, batch: Batch) -> Pillars:
        return ListedPillars(sort_into_cells(batch["points"], self.layout.grid, axes=3))
