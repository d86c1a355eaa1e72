"""The centre head on a sparse bird's-eye map, and its testing with flips."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from pcdet import sparse
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import register
from pcdet.models.dense_heads.center_base import CenterHeadBase, CenterPredictions, CenterTargets
from pcdet.models.layers.blocks import HEAD_NORM, sparse_block
from pcdet.models.layout import Layout
from pcdet.models.targets.centers import Centers

_UNMIRRORED = (1, 1)
_DOUBLE_FLIP = ((1, -1), (-1, 1), (-1, -1))


@register("DENSE_HEAD")
class VoxelNeXtHead(CenterHeadBase):
    """Detects objects from the active sites of a sparse map (VoxelNeXt; Chen et al., 2023).

    A scan has points on an object's surface, and often none at its centre. So the active site that is nearest to the
    centre predicts the object. No dense map is ever made, and the cost follows the points, not the range.

    It reads `encoded_spconv_tensor`, with two axes and R rows, and predicts `[R, channels]` for each branch.
    """

    class Settings(CenterHeadBase.Settings):
        """The keys of `VoxelNeXtHead`."""

        input_features: PositiveInt | None = None
        """The channels of the backbone's output. It is worked out if absent, and checked if present."""
        shared_conv_channel: PositiveInt | None = None
        """The channels of the hidden layers, which are the backbone's. It is checked if present."""
        kernel_size_head: PositiveInt = 3
        """The kernel size of the branches' hidden layers, in cells."""
        double_flip: bool = False
        """Whether evaluation averages over the scan and its three mirror images. That needs a symmetric range."""
        iou_branch: Literal[False] = False
        """A branch that predicts each box's IoU is not implemented."""

    needs = ("encoded_spconv_tensor",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        width = layout.channels
        if {settings.input_features, settings.shared_conv_channel} - {None, width}:
            problem = f"MODEL.DENSE_HEAD: INPUT_FEATURES and SHARED_CONV_CHANNEL must be the backbone's {width}"
            raise ConfigError(problem, fix="remove both keys")
        if settings.double_flip:
            self._check_mirroring()
            self.mirrors = _DOUBLE_FLIP

        def hidden_block() -> nn.Module:
            conv = sparse.SubMConv2d(width, width, settings.kernel_size_head, bias=settings.use_bias_before_norm)
            return sparse_block(conv, HEAD_NORM)

        def branch_layers(out_channels: int, layers: int) -> nn.Module:
            hidden = [hidden_block() for _ in range(layers - 1)]
            return sparse.SparseSequential(*hidden, sparse.SubMConv2d(width, out_channels, 1))

        self.build_heads(branch_layers)

    def _check_mirroring(self) -> None:
        """Refuse now what would otherwise fail only at the first evaluation."""
        low_x, low_y, _, high_x, high_y, _ = self.layout.grid.point_range
        if (low_x, low_y) != (-high_x, -high_y):
            problem = "MODEL.DENSE_HEAD.DOUBLE_FLIP needs a range that is symmetric about the sensor in x and y"
            raise ConfigError(problem, fix="change POINT_CLOUD_RANGE, or turn the flips off")
        for branch in self.branches.extra.values():
            branch.unmirror(torch.zeros(1, branch.channels), _UNMIRRORED)  # raises unless the branch defines it

    def forward(self, batch: Batch) -> CenterPredictions:
        """Run the branches on the active sites."""
        sparse_map = batch["encoded_spconv_tensor"]
        frame, y, x = sparse_map.indices.long().unbind(1)
        sites = torch.stack([frame, x, y], dim=1)
        return self.predict(lambda layers: layers(sparse_map).features, sites, sparse_map.batch_size)

    def targets(self, centers: Centers, sites: Tensor) -> CenterTargets:
        """The heatmap is the larger of two whole Gaussians: one around the object, and one around its nearest site."""
        frame = sites[:, 0]
        to_object = _squared_distances(sites, centers.positions)
        rows = _nearest_sites(to_object, frame, len(centers.used))
        site_positions = functional.pad(sites[:, 1:], (0, 0, 0, 1))[rows]
        to_either = to_object.minimum(_squared_distances(sites, site_positions))

        gaussians = (-to_either / (2 * centers.variances[frame])).exp() * centers.used[frame]
        heatmap = gaussians.new_zeros(len(sites), len(self.layout.class_names))
        heatmap.scatter_reduce_(1, centers.classes[frame], gaussians, "amax")
        return CenterTargets(heatmap, rows)

    def merge_mirrored(self, own: CenterPredictions, mirrored: Sequence[CenterPredictions]) -> CenterPredictions:
        """Mirror each image's predictions back, and average those that land on one cell."""
        original = own  # the parameter's name is that of the public `DenseHead.merge_mirrored`
        batch_size = original.batch_size
        sites = []
        values = []
        for signs, image in zip((_UNMIRRORED, *self.mirrors), (original, *mirrored), strict=True):
            sites.append(self._unmirror_sites(image.sites, signs))
            values.append(self._values_to_average(image, signs))
        width, height = self.layout.map_size
        images = sparse.SparseConvTensor(torch.cat(values), torch.cat(sites), (width + 1, height + 1), batch_size)
        mean = images.coalesce("mean")
        return CenterPredictions(batch_size, mean.indices.long(), self._outputs_from_average(mean.features, original))

    def _unmirror_sites(self, sites: Tensor, signs: tuple[int, int]) -> Tensor:
        """Cell i of N goes to N - i, not N - 1 - i, because its offset is counted from its lower corner."""
        sites = sites.clone()
        for axis, (sign, cells) in enumerate(zip(signs, self.layout.map_size, strict=True), start=1):
            if sign < 0:
                sites[:, axis] = cells - sites[:, axis]
        return sites

    def _values_to_average(self, image: CenterPredictions, signs: tuple[int, int]) -> Tensor:
        """All outputs for one mirror image, mirrored back and side by side: `[R, all channels]`."""
        columns = []
        for outputs in image.outputs:
            for name, branch in self.branches.by_name.items():
                columns.append(branch.to_average(branch.unmirror(outputs[name], signs)))
        return torch.cat(columns, dim=1)

    def _outputs_from_average(self, mean: Tensor, like: CenterPredictions) -> list[dict[str, Tensor]]:
        """Take the columns of `_values_to_average` apart again, into outputs with the channels of `like`."""
        merged = []
        start = 0
        for outputs in like.outputs:
            group = {}
            for name, branch in self.branches.by_name.items():
                end = start + outputs[name].shape[1]
                group[name] = branch.from_average(mean[:, start:end])
                start = end
            merged.append(group)
        return merged


def _squared_distances(sites: Tensor, points: Tensor) -> Tensor:
    """From each of `sites: [R, 3]` to the `points: [B, M, 2]` of its frame: `[R, M]` square cells."""
    frame = sites[:, 0]
    along_x = points[..., 0][frame] - sites[:, 1:2]
    along_y = points[..., 1][frame] - sites[:, 2:3]
    return along_x**2 + along_y**2


def _nearest_sites(distances: Tensor, frame: Tensor, frames: int) -> Tensor:
    """`[B, M]`: the first of the sites nearest to each object, or R in a frame without sites.

    `distances: [R, M]` are from each site to the objects of its `frame: [R]`.
    """
    site_count, object_count = distances.shape

    def least_in_each_frame(values: Tensor, otherwise: float) -> Tensor:
        least = values.new_full((frames, object_count), otherwise)
        return least.scatter_reduce_(0, frame[:, None].expand_as(values), values, "amin")

    is_nearest = distances == least_in_each_frame(distances, torch.inf)[frame]
    rows = torch.arange(site_count, device=frame.device)[:, None]
    return least_in_each_frame(rows.where(is_nearest, site_count), site_count)
