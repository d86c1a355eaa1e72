"""ResNet, with the names that torchvision and timm give its tensors."""

from typing import Literal

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pcdet.models.component import register
from pcdet.models.image_backbones.base import ImageBackbone, ImageBackboneSettings, below_prefix
from pcdet.models.layout import Layout

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}  # in each stage, by depth
_BOTTLENECKS_FROM = 50
_EXPANSION = 4  # of a bottleneck


class ResNetBlock(nn.Module):
    """Two 3 x 3 convolutions, or as a bottleneck a 3 x 3 between two 1 x 1, whose input is added to their output."""

    def __init__(self, in_channels: int, width: int, out_channels: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        if bottleneck:
            convs = [_conv(in_channels, width, 1), _conv(width, width, 3, stride), _conv(width, out_channels, 1)]
        else:
            convs = [_conv(in_channels, width, 3, stride), _conv(width, out_channels, 3)]
        self.depth = len(convs)
        for number, conv in enumerate(convs, start=1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(conv.out_channels))

        self.downsample: nn.Module = nn.Identity()
        if stride > 1 or in_channels != out_channels:
            self.downsample = nn.Sequential(_conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        hidden = x
        for number in range(1, self.depth + 1):
            hidden = getattr(self, f"conv{number}")(hidden)
            hidden = getattr(self, f"bn{number}")(hidden)
            if number < self.depth:
                hidden = hidden.relu()
        return (hidden + self.downsample(x)).relu()


@register("IMAGE_BACKBONE")
class ResNet(ImageBackbone):
    """Encodes images with residual convolutions (He et al., 2016).

    A stem takes them to stride 4, and each later stage halves the resolution and doubles the width. It reads
    `camera_images`, and gives `image_features`.
    """

    class Settings(ImageBackboneSettings):
        """The keys of ResNet."""

        depth: Literal[18, 34, 50, 101] = 50
        """The number of layers."""
        base_channels: PositiveInt = 64
        """The width of the stem, and the inner width of the first stage."""
        num_stages: int = Field(default=4, ge=1, le=4)
        """How many of the stages there are."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        bottleneck = settings.depth >= _BOTTLENECKS_FROM
        inner_widths = [settings.base_channels << stage for stage in range(settings.num_stages)]
        widths = inner_widths
        if bottleneck:
            widths = [_EXPANSION * width for width in inner_widths]
        super().__init__(settings, layout, widths)
        self._stage_names = [f"layer{stage + 1}" for stage in range(settings.num_stages)]

        self.conv1 = _conv(3, settings.base_channels, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(settings.base_channels)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        channels = settings.base_channels
        for stage, name in enumerate(self._stage_names):
            strides = [1] * _BLOCKS[settings.depth][stage]
            if stage > 0:
                strides[0] = 2
            blocks = nn.Sequential()
            for stride in strides:
                blocks.append(ResNetBlock(channels, inner_widths[stage], widths[stage], stride, bottleneck))
                channels = widths[stage]
            self.add_module(name, blocks)
        self.freeze()

    def extract(self, images: Tensor) -> list[Tensor]:
        x = self.maxpool(self.bn1(self.conv1(images)).relu())
        maps = []
        for stage, name in enumerate(self._stage_names):
            x = self.get_submodule(name)(x)
            if stage in self.settings.out_indices:
                maps.append(x)
        return maps

    def parts(self) -> list[nn.Module]:
        return [nn.ModuleList([self.conv1, self.bn1]), *map(self.get_submodule, self._stage_names)]

    def in_our_names(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return below_prefix(weights, ["conv1.weight"])


def _conv(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel, stride, padding=kernel // 2, bias=False)
