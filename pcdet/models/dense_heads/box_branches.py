"""The branches that every centre head has: the heatmap, and the parts of a box's code.

The head trains these itself: the heatmap at every site, and the parts as one code under one L1 loss.
`pcdet.models.targets.centers` makes their targets, and decodes them.
"""

from torch import Tensor, nn

from pcdet.models.dense_heads.branch import Branch, register_branch
from pcdet.models.targets.losses import PRIOR_LOGIT
from pcdet.ops.transfers import constant


class Heatmap(Branch):
    """A logit for each class: whether an object's centre is here. Its channels are the classes of its group."""

    def initialise(self, layers: nn.Module) -> None:
        """Start with low scores, or the loss of the many empty sites would swamp the first steps."""
        *_, output_bias = layers.parameters()
        nn.init.constant_(output_bias, PRIOR_LOGIT)

    def unmirror(self, output: Tensor, signs: tuple[int, int]) -> Tensor:
        return output

    def to_average(self, output: Tensor) -> Tensor:
        return output.sigmoid()

    def from_average(self, mean: Tensor) -> Tensor:
        return mean.logit()


class BoxBranch(Branch):
    """A part of the box code. `HEAD_ORDER` lists these."""

    def unmirror(self, output: Tensor, signs: tuple[int, int]) -> Tensor:
        return output


class _PlanarVector(BoxBranch):
    """An x and a y, which change sign with their axes."""

    channels = 2

    def unmirror(self, output: Tensor, signs: tuple[int, int]) -> Tensor:
        return output * constant(signs, like=output)


@register_branch("center")
class CenterOffset(_PlanarVector):
    """From the site to the object's centre, in cells. It restores what the map's stride rounds away."""


@register_branch("height")  # TransFusion's name for it
@register_branch("center_z")
class CenterZ(BoxBranch):
    """The z of the object's centre, in metres."""

    channels = 1


@register_branch("dim")
class Size(BoxBranch):
    """The logarithms of the length, the width and the height in metres. Mirror images are averaged in metres."""

    channels = 3

    def to_average(self, output: Tensor) -> Tensor:
        return output.exp()

    def from_average(self, mean: Tensor) -> Tensor:
        return mean.log()


@register_branch("rot")
class Heading(_PlanarVector):
    """The heading's cosine and sine, which unlike the angle do not jump after a whole turn."""


@register_branch("vel")
class Velocity(_PlanarVector):
    """The velocity along x and y, in metres per second."""
