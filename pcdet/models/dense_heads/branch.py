"""What a branch of a head is, and how a kind of branch is registered.

A centre head is a handful of small stacks of layers on the same features, each of which predicts one thing: the
heatmap, the size, the heading. The head owns the layers, so one `Branch` serves dense maps, sparse maps and queries.
"""

from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, TypeVar

from pydantic import PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.config.registry import Registry
from pcdet.errors import ConfigError
from pcdet.models.layout import Layout

BranchClass = TypeVar("BranchClass", bound=type)


class BranchSettings(config.LowerCaseSettings):
    """One entry of `SEPARATE_HEAD_CFG.HEAD_DICT`. A kind of branch may add keys of its own."""

    out_channels: PositiveInt | None = None
    """The values that the branch predicts at each site. It is worked out if absent, and checked if present."""
    num_conv: PositiveInt = 2
    """The branch's layers, the output layer included."""


class MatchedObjects(NamedTuple):
    """Labelled objects, each beside the prediction that has to learn it.

    Each of the B frames has N slots. A slot that holds no object has stand-in values: its loss is not counted, and no
    gradient passes through it. Boxes are in the LiDAR frame, in metres and radians.

    Attributes:
        boxes: `[B, N, 7 or 9]`: the predicted boxes. They carry a gradient, so detach them to make a target.
        gt_boxes: `[B, N, 7 or 9]`: the labelled boxes. An unknown velocity is NaN.
        labels: `[B, N]` int64: the labelled classes, counted from 1.
        valid: `[B, N]` bool: whether the slot holds an object.
    """

    boxes: Tensor
    gt_boxes: Tensor
    labels: Tensor
    valid: Tensor


class Branch:
    """One kind of output of the centre heads and `TransFusionHead`: its size, its loss and its effects.

    Set `channels`, override `losses` and whichever other methods apply, and register the class. A head then builds
    layers for it if `SEPARATE_HEAD_CFG.HEAD_DICT` has an entry of that name.

    ```python
    @register_branch("volume")
    class Volume(Branch):
        channels = 1

        def losses(self, output, matched):
            target = matched.gt_boxes[..., 3:6].prod(-1).log()
            return {"volume_loss": (output[..., 0] - target).abs()}

        def fields(self, output, boxes):
            return {"pred_volumes": output[:, 0].exp()}
    ```

    A branch is no module, and keeps nothing between calls. Its methods get values in full precision.

    Args:
        settings: Its entry in `HEAD_DICT`, as an instance of its `Settings`. For keys of its own, a subclass nests a
            class `Settings(Branch.Settings)`.
        layout: The layout of the head's input, which has the class names.
        head_settings: The settings of the head that it is part of.

    Attributes:
        channels: The values that it predicts at each site. A constructor may set this from the arguments.
        head_keys: Keys elsewhere in the head's block that are this branch's, such as OpenPCDet's configs have. It maps
            a dotted path like `POST_PROCESSING.IOU_RECTIFIER` to the field of `Settings` that receives the value.
    """

    Settings = BranchSettings

    channels: int
    head_keys: ClassVar[Mapping[str, str]] = {}

    def __init__(self, settings: BranchSettings, layout: Layout, head_settings: config.Settings) -> None:
        self.settings = settings
        self.layout = layout
        self.head_settings = head_settings

    def initialise(self, layers: nn.Module) -> None:
        """Change the initial weights. By default they stay as the head drew them.

        Args:
            layers: The stack that the head built for this branch. Its last parameter is the output's bias.
        """

    def losses(self, output: Tensor, matched: MatchedObjects) -> dict[str, Tensor]:
        """Compute each object's loss.

        The head sums a term over the objects and divides by their number in the whole batch. So a batch that is split
        into micro-batches keeps its gradient, with no care taken here.

        Args:
            output: `[B, N, channels]`: the branch's prediction for each object.
            matched: The objects, with the boxes that were predicted for them.

        Returns:
            Weighted losses `[B, N]`, by their names in the log. A centre head appends `_head_<group>` to each name.
        """
        raise NotImplementedError(f"the branch {type(self).__name__} defines no `losses`, so it would learn nothing")

    def rescore(self, output: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        """Correct the scores of boxes. By default they stay.

        The heatmap's scores decide which boxes pass `SCORE_THRESH`. The corrected ones rank them in NMS and are
        reported. They are also what a second stage and an exported model receive.

        Args:
            output: `[N, channels]`: the branch's prediction for each box.
            scores: `[N]`, from 0 to 1.
            labels: `[N]` int64 classes, counted from 1.

        Returns:
            The new scores `[N]`, from 0 to 1.
        """
        return scores

    def fields(self, output: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        """Add to a frame's detections. By default nothing is added. A second stage does not pass these on.

        Args:
            output: `[N, channels]`: the branch's prediction for each box.
            boxes: `[N, 7 or 9]`, in the LiDAR frame.

        Returns:
            Values `[N, ...]`, by the keys under which they join `pred_boxes`.
        """
        return {}

    def unmirror(self, output: Tensor, signs: tuple[int, int]) -> Tensor:
        """Turn a prediction for a mirror image of the scan into one for the scan, for testing with flips.

        There is no default, because a direction that is averaged with its own mirror image would silently vanish.

        Args:
            output: `[N, channels]`.
            signs: The factors, 1 or -1, that x and y had in the mirror image.

        Returns:
            `[N, channels]`. That is `output` itself for a quantity that a mirror does not change.

        Raises:
            ConfigError: Unless a subclass overrides it. A head that tests with flips finds that out when it is built.
        """
        raise ConfigError(
            f"MODEL.DENSE_HEAD tests with flips, but its branch {type(self).__name__} does not say how it is mirrored",
            fix="define `unmirror` in the branch's class, or turn DOUBLE_FLIP off",
        )

    def to_average(self, output: Tensor) -> Tensor:
        """Convert an output to the form in which those of the mirror images are averaged. By default it stays.

        Args:
            output: `[N, channels]`.

        Returns:
            `[N, channels]`.
        """
        return output

    def from_average(self, mean: Tensor) -> Tensor:
        """Undo `to_average`.

        Args:
            mean: `[N, channels]`: the average over the mirror images.

        Returns:
            `[N, channels]`, like an output of the branch's layers.
        """
        return mean


BRANCHES: Registry[Branch] = Registry("head branch")


def register_branch(name: str) -> Callable[[BranchClass], BranchClass]:
    """Make a class decorator, after which `SEPARATE_HEAD_CFG.HEAD_DICT` can list the branch.

    Args:
        name: The branch's key in `HEAD_DICT`, which also names its layers in checkpoints.

    Returns:
        The decorator, for a subclass of `Branch`.
    """
    return BRANCHES.register(name)
