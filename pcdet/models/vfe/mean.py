"""The simplest voxel encoder, which has no weights."""

import torch
from torch import Tensor

from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layout import Layout


@register("VFE")
class MeanVFE(Component):
    """Describes each voxel by the mean of its points, which is enough where voxels are a few centimetres wide.

    It reads `voxels`, `[V, points per voxel, C]`, and gives `voxel_features`, `[V, C]`. Having no weights, it can run
    in the loader, whose batches are then a fraction of the size. Such a batch passes through as it is.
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
        is_averaged = "voxel_features" in batch and "voxels" not in batch
        if not is_averaged:
            batch["voxel_features"] = average_voxels(batch["voxels"], batch["voxel_num_points"], self.settings)
        return batch


def average_voxels(voxels: Tensor, counts: Tensor, settings: MeanVFE.Settings) -> Tensor:
    """`[V, C]`, from `voxels: [V, points per voxel, C]` and the `counts: [V]` of their points."""
    features = voxels.sum(1) / counts.clamp(min=1)[:, None]  # the padding is zeros
    if settings.max_of_last:
        return torch.cat([features[:, :-1], voxels[..., -1:].amax(1)], dim=1)
    return features
