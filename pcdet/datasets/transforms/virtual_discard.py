"""VirConv's processors, for scans whose last feature tags each point as real or virtual."""

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat

from pcdet.config import settings as config
from pcdet.datasets.kitti.virtual_points import REAL
from pcdet.datasets.scene import Scene
from pcdet.datasets.transforms.processors import CountPerMode
from pcdet.datasets.transforms.steps import Step, StepContext, register_processor
from pcdet.errors import ConfigError


class _Tagged(Step):
    def __init__(self, settings: config.Settings, context: StepContext) -> None:
        super().__init__(settings, context)
        if context.data.point_feature_encoding.used_feature_list[-1] != "tag":
            raise ConfigError("a processor of virtual points needs `tag` as the last used feature", fix="add it")


@register_processor("discard_virtual_points")
class Discard(_Tagged):
    """Keeps a share of the virtual points: the distant ones, where the scan is sparse, and a sample of the others."""

    class Settings(config.Settings):
        kept_share: float = Field(default=0.2, ge=0, le=1)
        bins: CountPerMode = CountPerMode(train=2, test=10)
        reach: PositiveFloat = 60  # metres along x, which the bins divide; the last has no end

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        kept, x = scene.points[:, -1] >= REAL, scene.points[:, 0]
        count = self.settings.bins.train if self.context.training else self.settings.bins.test
        rows = np.flatnonzero(~kept & (x >= 0))
        wanted = self.settings.kept_share * np.sum(~kept)
        bins = (x[rows] * count / self.settings.reach).clip(max=count - 1).astype(int)
        sizes = np.bincount(bins, minlength=count)
        onwards = sizes[::-1].cumsum()[::-1]
        # The bins that could stay whole, were the nearer ones cut to their size.
        fitting = np.flatnonzero(onwards + np.arange(count) * sizes < wanted)
        whole_from, whole = (fitting[0], onwards[fitting[0]]) if len(fitting) else (count - 1, 0)
        most = int((int(wanted) - whole) / (whole_from + 1e-4))
        kept[rows[bins >= whole_from]] = True
        for number in range(whole_from):
            kept[rng.choice(rows[bins == number], min(most, sizes[number]), replace=False)] = True
        return scene.keep_points(kept)


@register_processor("real_points_first")
class RealFirst(_Tagged):
    """The caps on voxels and on their points keep the first."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        return scene.replace(points=scene.points.take(np.argsort(scene.points[:, -1] < REAL, kind="stable"), axis=0))
