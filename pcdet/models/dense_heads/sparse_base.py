"""What the centre heads on a sparse bird's-eye map share: their layers, and their testing with flips."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from pcdet import sparse
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.dense_heads.center_base import CenterHeadBase, CenterPredictions
from pcdet.models.layers.blocks import sparse_block
from pcdet.models.layout import Layout
from pcdet.models.targets.centers import Centers

_UNMIRRORED = (1, 1)
_DOUBLE_FLIP = ((1, -1), (-1, 1), (-1, -1))


class SparseHeadBase(CenterHeadBase):
    """A centre head that reads `encoded_spconv_tensor`, with two axes. A subclass draws the targets."""

    class Settings(CenterHeadBase.Settings):
        """The keys of both sparse centre heads."""

        shared_conv_channel: PositiveInt | None = None
        """The channels of the hidden layers, which are the backbone's. It is checked if present."""
        kernel_size_head: PositiveInt = 3
        """The kernel size of the branches' hidden layers, in cells."""
        double_flip: bool = False
        """Whether evaluation averages over the scan and its three mirror images. That needs a symmetric range."""

    needs = ("encoded_spconv_tensor",)
    counts_peaks_on_the_map = True
    settings: Settings

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        width = layout.channels
        if settings.shared_conv_channel not in (None, width):
            problem = f"MODEL.DENSE_HEAD.SHARED_CONV_CHANNEL must be the backbone's {width}"
            raise ConfigError(problem, fix="remove the key")
        if settings.double_flip:
            self._check_mirroring()
            self.mirrors = _DOUBLE_FLIP

        def branch_layers(out_channels: int, layers: int) -> nn.Module:
            hidden = [sparse_block(self.hidden_conv(width), settings.norm) for _ in range(layers - 1)]
            return sparse.SparseSequential(*hidden, sparse.SubMConv2d(width, out_channels, 1))

        self.build_heads(branch_layers)

    def hidden_conv(self, width: int) -> sparse.SparseConvolution:
        """Build the convolution of one hidden layer."""
        return sparse.SubMConv2d(width, width, self.settings.kernel_size_head, bias=self.settings.use_bias_before_norm)

    def _check_mirroring(self) -> None:
        """Refuse now what would otherwise fail only at the first evaluation."""
        low_x, low_y, _, high_x, high_y, _ = self.layout.grid.point_range
        if (low_x, low_y) != (-high_x, -high_y):
            problem = "MODEL.DENSE_HEAD.DOUBLE_FLIP needs a range that is symmetric about the sensor in x and y"
            raise ConfigError(problem, fix="change POINT_CLOUD_RANGE, or turn the flips off")
        for branch in self.branches.extra.values():
            branch.unmirror(torch.zeros(1, branch.channels), _UNMIRRORED)  # raises unless the branch defines it

    def forward(self, batch: Batch) -> CenterPredictions:
        """Run the branches, all of which end on the same sites."""
        maps = []

        def run(layers: nn.Module) -> Tensor:
            maps.append(layers(batch["encoded_spconv_tensor"]))
            return maps[-1].features

        outputs = self.run_branches(run)
        frame, y, x = maps[0].indices.long().unbind(1)
        return CenterPredictions(maps[0].batch_size, torch.stack([frame, x, y], dim=1), outputs)

    def heatmap_of(self, gaussians: Tensor, centers: Centers, frame: Tensor) -> Tensor:
        """`[R, classes]`: the maximum of `gaussians: [R, M]`, at each site those of the objects in its `frame: [R]`."""
        heatmap = gaussians.new_zeros(len(frame), len(self.layout.class_names))
        return heatmap.scatter_reduce_(1, centers.classes[frame], gaussians * centers.used[frame], "amax")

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


def squared_distances(sites: Tensor, points: Tensor) -> Tensor:
    """From each of `sites: [R, 3]` to the `points: [B, M, 2]` of its frame: `[R, M]` square cells."""
    frame = sites[:, 0]
    along_x = points[..., 0][frame] - sites[:, 1:2]
    along_y = points[..., 1][frame] - sites[:, 2:3]
    return along_x**2 + along_y**2


def nearest_sites(distances: Tensor, frame: Tensor, frames: int) -> tuple[Tensor, Tensor]:
    """The first of the sites nearest to each object, or R in a frame without sites, and its distance: both `[B, M]`.

    `distances: [R, M]` are from each site to the objects of its `frame: [R]`.
    """
    site_count, object_count = distances.shape

    def least_in_each_frame(values: Tensor, otherwise: float) -> Tensor:
        least = values.new_full((frames, object_count), otherwise)
        return least.scatter_reduce_(0, frame[:, None].expand_as(values), values, "amin")

    least_distances = least_in_each_frame(distances, torch.inf)
    rows = torch.arange(site_count, device=frame.device)[:, None]
    nearest_rows = rows.where(distances == least_distances[frame], site_count)
    return least_in_each_frame(nearest_rows, site_count), least_distances
