"""VoxelNeXt's centre head, which predicts from the active sites as they are."""

from typing import Literal

from pydantic import PositiveFloat, model_validator
from torch import Tensor
from torch.nn import functional

from pcdet.models.component import register
from pcdet.models.dense_heads.center_base import CenterTargets
from pcdet.models.dense_heads.sparse_base import SparseHeadBase, nearest_sites, squared_distances
from pcdet.models.targets.centers import Centers


@register("DENSE_HEAD")
class VoxelNeXtHead(SparseHeadBase):
    """Detects objects from the active sites of a sparse map (VoxelNeXt; Chen et al., 2023).

    A scan has points on an object's surface, and often none at its centre. So the active site that is nearest to the
    centre predicts the object. No dense map is ever made, and the cost follows the points, not the range.

    It reads `encoded_spconv_tensor`, with two axes and R rows, and predicts `[R, channels]` for each branch.
    """

    class Settings(SparseHeadBase.Settings):
        """The keys of `VoxelNeXtHead`."""

        bn_eps: Literal[None] = None
        """OpenPCDet's head does not read this key, so its checkpoints assume torch's value."""
        bn_mom: Literal[None] = None
        """Likewise."""
        gaussian_ratio: PositiveFloat = 1.0
        """A factor for the Gaussians' radii."""
        gaussian_type: tuple[Literal["nearst", "gt_center"], ...] = ("nearst", "gt_center")
        """An object's Gaussians: one around its nearest site, in OpenPCDet's spelling, and one around its centre."""
        iou_branch: bool = False
        """Switches on the IoU loss of the boxes, scores that are rectified by the branch `iou`, and NMS by class."""

        @property
        def has_iou_reg_loss(self) -> bool:
            return self.iou_reg_loss or self.iou_branch

        @property
        def has_nms_by_class(self) -> bool:
            return self.iou_branch

        @model_validator(mode="after")
        def _consistent(self) -> "VoxelNeXtHead.Settings":
            if self.iou_branch and "iou" not in self.separate_head_cfg.entries:
                raise ValueError("IOU_BRANCH needs an entry `iou` in SEPARATE_HEAD_CFG.HEAD_DICT")
            if "nearst" not in self.gaussian_type:
                raise ValueError("GAUSSIAN_TYPE must list nearst, or the heatmap has no peak to learn")
            return self

    settings: Settings

    def targets(self, centers: Centers, sites: Tensor) -> CenterTargets:
        """The heatmap is the larger of two whole Gaussians: one around the object, and one around its nearest site."""
        frame = sites[:, 0]
        to_object = squared_distances(sites, centers.positions)
        rows, _ = nearest_sites(to_object, frame, len(centers.used))
        distances = squared_distances(sites, functional.pad(sites[:, 1:], (0, 0, 0, 1))[rows])
        if "gt_center" in self.settings.gaussian_type:
            distances = distances.minimum(to_object)
        variances = centers._replace(radii=centers.radii * self.settings.gaussian_ratio).variances
        gaussians = (-distances / (2 * variances[frame])).exp()
        return CenterTargets(self.heatmap_of(gaussians, centers, frame), rows)
