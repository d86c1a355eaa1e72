"""SAFDNet's centre head, whose sites reach a little beyond those of its sparse map."""

from typing import Literal

import torch
from torch import Tensor

from pcdet import sparse
from pcdet.errors import ConfigError
from pcdet.models.component import register
from pcdet.models.dense_heads.branch_set import SeparateHeadSettings
from pcdet.models.dense_heads.center_base import CenterTargets
from pcdet.models.dense_heads.sparse_base import SparseHeadBase, nearest_sites, squared_distances
from pcdet.models.layers.blocks import kaiming_
from pcdet.models.layout import Layout
from pcdet.models.targets.centers import Centers


class SparseBranchesSettings(SeparateHeadSettings):
    """The branches that `SparseCenterHead` has beside its heatmap."""

    heatmap_name = "heatmap"


@register("DENSE_HEAD")
class SparseCenterHead(SparseHeadBase):
    """Detects objects from a sparse map that has been diffused to their centres (SAFDNet; Zhang et al., 2024).

    Since there are sites at the centres, an object has one narrow Gaussian, where VoxelNeXt needs two wide ones.

    It reads `encoded_spconv_tensor`, with two axes, and predicts `[R, channels]` for each branch.
    """

    class Settings(SparseHeadBase.Settings):
        """The keys of `SparseCenterHead`."""

        separate_head_cfg: SparseBranchesSettings = SparseBranchesSettings()
        """The branches other than the heatmap."""
        head_conv_type: Literal["spconv", "subm"] = "spconv"
        """With `spconv` each hidden layer also activates the cells around its input's sites. `subm` keeps the sites."""

    settings: Settings

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        depths = {branch.settings.num_conv for branch in self.branches.by_name.values()}
        if settings.head_conv_type == "spconv" and len(depths) > 1:
            problem = "MODEL.DENSE_HEAD: the branches have different numbers of layers, so their sites would differ"
            raise ConfigError(problem, fix="make NUM_HM_CONV and every num_conv equal, or set HEAD_CONV_TYPE: subm")
        for group in self.heads_list:
            layers = group.get_submodule("heatmap")
            self.branches.by_name["heatmap"].initialise(kaiming_(layers))

    def hidden_conv(self, width: int) -> sparse.SparseConvolution:
        if self.settings.head_conv_type == "subm":
            return super().hidden_conv(width)
        kernel = self.settings.kernel_size_head
        return sparse.SparseConv2d(width, width, kernel, padding=kernel // 2, bias=self.settings.use_bias_before_norm)

    def targets(self, centers: Centers, sites: Tensor) -> CenterTargets:
        """The Gaussian lies around the object's cell, and is scaled so that it is 1 at the nearest sites."""
        frame = sites[:, 0]
        distances = squared_distances(sites, centers.cells.to(centers.positions.dtype))
        rows, least_distances = nearest_sites(distances, frame, len(centers.used))
        gaussians = ((least_distances[frame] - distances) / (2 * centers.variances[frame])).exp()
        is_drawn = (distances <= 2 * centers.radii[frame] ** 2) & (gaussians >= torch.finfo(torch.float32).eps)
        return CenterTargets(self.heatmap_of(gaussians * is_drawn, centers, frame), rows)
