"""MSMDFusion's view transform: each lifted point takes the image's features at its pixel."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.fusion.projection import pixel_numbers
from pcdet.models.layers.blocks import dense_block
from pcdet.models.layout import Layout, Stage
from pcdet.ops.neighbours import group_valid_rows
from pcdet.ops.transfers import constant

_KERNELS = (5, 5, 3)  # for each level of the neck
_MATRIX_ENTRIES = 16


@register("VTRANSFORM")
class MultiDepthPainting(Component):
    """Gives the points that were lifted from 2D detections their images' features (MSMDFusion; Jiao et al., 2023).

    A pixel was lifted to several depths, of which most are wrong. So its feature is first mixed with the scan's depths
    around it, and each point then weighs that by how well its own depth fits. It reads three levels of `image_fpn`, and
    gives `lifted_features`, with `[L, the points' own values + OUT_CHANNELS]` for each.
    """

    class Settings(config.Settings):
        """The keys of MultiDepthPainting."""

        out_channels: PositiveInt = 49
        """The width of the image features that a point takes."""
        released_form: bool = False
        """Whether a point's weight is the ReLU of a layer that also sees the camera's matrix, as the authors' weights
        need. Otherwise it is the paper's sigmoid. A ReLU that starts at zero for a camera never learns."""

    needs = ("image_fpn", "camera_images", "lifted_points", "lifted_pixels", "camera_calibrations")
    gives = ("lifted_features",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        levels = layout.image_levels
        if len(levels) != len(_KERNELS):
            problem = f"MultiDepthPainting needs {len(_KERNELS)} levels of image features, and gets {len(levels)}"
            raise ConfigError(problem, fix=f"use a MODEL.NECK named FPN, with NUM_OUTS {len(_KERNELS)}")
        width = settings.out_channels
        painted = tuple(Stage(layout.lifted_channels + width, level.stride) for level in levels)
        super().__init__(layout.replace(image_levels=painted))
        self.released_form = settings.released_form
        self._image_size = layout.needed_images("MultiDepthPainting").size

        self.conv1x1_blocks = nn.ModuleList()  # the authors' name
        for level, kernel in zip(levels, _KERNELS, strict=True):
            conv = nn.Conv2d(level.channels + 1, width, kernel, padding=kernel // 2, bias=False)
            self.conv1x1_blocks.append(nn.Sequential(*dense_block(conv)))
        if settings.released_form:
            self.score_net = nn.Sequential(nn.Linear(width + 1 + _MATRIX_ENTRIES, 1), nn.ReLU())
        else:
            scoring = nn.Linear(width + 1, 1)
            nn.init.zeros_(scoring.weight[:, -1])  # or the depth, in metres, would start the sigmoid saturated
            self.score_net = nn.Sequential(scoring, nn.Sigmoid())

    def forward(self, batch: Batch) -> Batch:
        calibrations = batch["camera_calibrations"]
        frames, cameras, u, v, depths, is_real = batch["lifted_pixels"].unbind(1)
        images = frames.long() * calibrations.shape[1] + cameras.long()
        real_pixels = pixel_numbers(images, u, v, self._image_size).where(is_real > 0, -1)
        depth_images = self._depth_images(real_pixels, depths, count=len(batch["image_fpn"][0]))

        context = [depths[:, None]]
        if self.released_form:
            entries = calibrations.flatten(0, 1).flatten(1).index_select(0, images)
            context += [entries, constant([0, 0, 0, 1], like=entries).expand(len(entries), -1)]

        batch["lifted_features"] = []
        for block, level, x in zip(self.conv1x1_blocks, self.layout.image_levels, batch["image_fpn"], strict=True):
            size = (x.shape[2], x.shape[3])
            x = block(torch.cat([x, functional.interpolate(depth_images, size, mode="bilinear")], dim=1))
            cells = pixel_numbers(images, u / level.stride, v / level.stride, size)
            features = group_valid_rows(x.permute(0, 2, 3, 1).flatten(0, 2), cells)
            weights = self.score_net(torch.cat([features, *context], dim=1))
            batch["lifted_features"].append(torch.cat([batch["lifted_points"][:, 1:], weights * features], dim=1))
        return batch

    def _depth_images(self, pixels: Tensor, depths: Tensor, count: int) -> Tensor:
        """`[count, 1, H, W]`: the depth of the last point in each pixel, or 0. `pixels: [L]` is -1 for none."""
        height, width = self._image_size
        numbers = torch.arange(1, len(pixels) + 1, dtype=torch.int32, device=pixels.device)
        last = numbers.new_zeros(1 + count * height * width).scatter_reduce_(0, pixels + 1, numbers, "amax")
        return functional.pad(depths, (1, 0)).index_select(0, last[1:]).view(count, 1, height, width)
