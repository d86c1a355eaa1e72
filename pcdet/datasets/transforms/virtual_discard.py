"""The processors of VirConv (Wu et al., 2023), for scans whose last feature tags each point as real or virtual.

Virtual points come from an image's completed depth. There are many of them, mostly nearby, where the scan is dense
enough without them.
"""

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat

from pcdet.config import settings as config
from pcdet.datasets.kitti.virtual_points import REAL
from pcdet.datasets.scene import Scene
from pcdet.datasets.transforms.processors import CountPerModeSettings
from pcdet.datasets.transforms.steps import Step, StepContext, register_processor
from pcdet.errors import ConfigError
from pcdet.structures.geometry import Array


class _TaggedPointsStep(Step):
    """A step that needs the tag as the last feature."""

    def __init__(self, settings: config.Settings, context: StepContext) -> None:
        super().__init__(settings, context)
        if context.data.point_feature_encoding.used_feature_list[-1] != "tag":
            raise ConfigError("a processor of virtual points needs `tag` as the last used feature", fix="add it")


@register_processor("discard_virtual_points")
class DiscardVirtualPoints(_TaggedPointsStep):
    """Keeps a share of the virtual points: the distant ones, where the scan is sparse, and a sample of the others."""

    class Settings(config.Settings):
        """The keys of `discard_virtual_points`."""

        kept_share: float = Field(default=0.2, ge=0, le=1)
        """The share of the virtual points to keep. Every real point is kept."""
        bins: CountPerModeSettings = CountPerModeSettings(train=2, test=10)
        """The number of bins of distance, in training and in evaluation. Near bins are sampled to the same size."""
        reach: PositiveFloat = 60
        """The distance along x that the bins divide, in metres. The last bin has no end."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        is_real = scene.points[:, -1] >= REAL
        x = scene.points[:, 0]
        rows = np.flatnonzero(~is_real & (x >= 0))

        bin_count = self.settings.bins.for_mode(self.context.training)
        bins = (x[rows] * bin_count / self.settings.reach).clip(max=bin_count - 1).astype(int)
        bin_sizes = np.bincount(bins, minlength=bin_count)
        first_whole_bin, quota = _share_out(bin_sizes, wanted=self.settings.kept_share * np.sum(~is_real))

        kept = is_real
        kept[rows[bins >= first_whole_bin]] = True
        for near_bin in range(first_whole_bin):
            sampled = rng.choice(rows[bins == near_bin], min(quota, bin_sizes[near_bin]), replace=False)
            kept[sampled] = True
        return scene.keep_points(kept)


def _share_out(bin_sizes: Array, wanted: float) -> tuple[int, int]:
    """The first of the distant bins that stay whole, and the most points that each nearer bin keeps."""
    bin_count = len(bin_sizes)
    points_from_here_on = bin_sizes[::-1].cumsum()[::-1]
    # The bins that could stay whole, were the nearer ones cut to their size.
    fitting = np.flatnonzero(points_from_here_on + np.arange(bin_count) * bin_sizes < wanted)
    if len(fitting):
        first_whole_bin = fitting[0]
        left_for_near_bins = int(wanted) - points_from_here_on[first_whole_bin]
    else:
        first_whole_bin = bin_count - 1
        left_for_near_bins = int(wanted)
    return first_whole_bin, int(left_for_near_bins / (first_whole_bin + 1e-4))  # there may be no nearer bin


@register_processor("real_points_first")
class RealPointsFirst(_TaggedPointsStep):
    """Puts the real points before the virtual ones, since the caps on voxels and on their points keep the first."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        is_virtual = scene.points[:, -1] < REAL
        return scene.take_points(np.argsort(is_virtual, kind="stable"))
