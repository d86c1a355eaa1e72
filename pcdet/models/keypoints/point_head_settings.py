"""The config keys of the point heads."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from pcdet.config.settings import LowerCaseSettings, Settings, Widths


class PointCoderSettings(LowerCaseSettings):
    """How a box is coded relative to a point."""

    use_mean_size: bool = True
    """Whether offsets and sizes are counted in the usual size of the box's class, and not in metres."""
    mean_size: tuple[tuple[PositiveFloat, PositiveFloat, PositiveFloat], ...] = ()
    """That length, width and height for each of CLASS_NAMES, in metres."""


class PointTargetSettings(Settings):
    """How points are labelled."""

    gt_extra_width: tuple[float, float, float] = (0.2, 0.2, 0.2)
    """Metres that are added to a box's length, width and height. A point in the shell between the box and the larger
    one counts as neither foreground nor background."""
    box_coder: Literal["PointResidualCoder"] | None = None
    """With this key, the part head also proposes a box at each point."""
    box_coder_config: PointCoderSettings = PointCoderSettings()
    """How those boxes are coded."""


class PointLossWeightSettings(LowerCaseSettings):
    """The weights of a point head's losses."""

    point_cls_weight: NonNegativeFloat = 1.0
    """The weight of the points' classification loss."""
    point_part_weight: NonNegativeFloat = 1.0
    """The weight of the loss on a point's place in its box."""
    point_box_weight: NonNegativeFloat = 1.0
    """The weight of the smooth L1 loss on the box's code."""
    code_weights: tuple[float, ...] | None = None
    """A further weight for each of the code's 8 values. By default all are 1."""


class PointLossSettings(Settings):
    """A point head's losses."""

    inert_keys = ("LOSS_REG",)  # OpenPCDet's heads run with only one kind

    loss_weights: PointLossWeightSettings = PointLossWeightSettings()
    """The weight of each loss."""


class PointHeadSettings(Settings):
    """The keys of all point heads."""

    class_agnostic: bool = False
    """Whether the head has one score for all classes."""
    cls_fc: Widths = (256, 256)
    """The widths of the hidden layers that lead to the scores."""
    use_point_features_before_fusion: bool = False
    """Whether the head reads all that was pooled at a keypoint, instead of the narrower fused features."""
    target_config: PointTargetSettings = PointTargetSettings()
    """How points are labelled."""
    loss_config: PointLossSettings = PointLossSettings()
    """The losses."""


class BoxHeadSettings(PointHeadSettings):
    """The keys of PointHeadBox."""

    reg_fc: Widths = (256, 256)
    """The widths of the hidden layers that lead to the box."""


class PartHeadSettings(BoxHeadSettings):
    """The keys of PointIntraPartOffsetHead."""

    part_fc: Widths = ()
    """The widths of the hidden layers that lead to the point's place in its box."""
