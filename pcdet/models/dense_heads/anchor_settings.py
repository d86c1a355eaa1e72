"""The settings that both anchor heads have."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from pcdet.config.settings import LowerCaseSettings, Settings
from pcdet.models.targets.anchors import AnchorSettings


class BoxCoderSettings(LowerCaseSettings):
    """How a box is expressed relative to its anchor."""

    code_size: Literal[7, 9] = 7
    """The values of a box: 7, or 9 with velocities."""
    encode_angle_by_sincos: bool = False
    """Whether the heading is regressed as a cosine and a sine, which makes the code one value longer."""


class AnchorAssignerSettings(Settings):
    """How anchors are matched with labels. The IoU thresholds are in `ANCHOR_GENERATOR_CONFIG`."""

    inert_keys = ("SAMPLE_SIZE",)  # read only when anchors are sampled

    name: Literal["AxisAlignedTargetAssigner"] = "AxisAlignedTargetAssigner"
    """Boxes are turned to the nearest axis before their IoU is taken. No other assigner is implemented."""
    pos_fraction: Literal[-1] = -1
    """All anchors are trained. Sampling a share of positives is not implemented."""
    norm_by_num_examples: Literal[False] = False
    """Dividing the regression weights by the number of examples is not implemented."""
    match_height: Literal[False] = False
    """The IoU is taken from above. Matching by 3D IoU is not implemented."""
    box_coder: Literal["ResidualCoder"] = "ResidualCoder"
    """A box is coded as its residual from the anchor. No other coder is implemented."""
    box_coder_config: BoxCoderSettings = BoxCoderSettings()
    """The coder's options."""


class AnchorLossWeightSettings(LowerCaseSettings):
    """The weights of an anchor head's losses."""

    cls_weight: NonNegativeFloat = 1.0
    """The weight of the classes' focal loss."""
    pos_cls_weight: NonNegativeFloat = 1.0
    """A further weight of that loss at positive anchors."""
    neg_cls_weight: NonNegativeFloat = 1.0
    """A further weight of that loss at background anchors."""
    loc_weight: NonNegativeFloat = 2.0
    """The weight of the box code's loss."""
    dir_weight: NonNegativeFloat = 0.2
    """The weight of the direction bins' cross-entropy."""
    code_weights: tuple[float, ...] | None = None
    """A factor for the error of each value of the box code. By default all are 1."""


class AnchorLossSettings(Settings):
    """An anchor head's losses."""

    reg_loss_type: Literal["WeightedSmoothL1Loss", "WeightedL1Loss"] = "WeightedSmoothL1Loss"
    """Whether the box code's loss is smooth L1 or plain L1."""
    loss_weights: AnchorLossWeightSettings = AnchorLossWeightSettings()
    """The weight of each loss."""


class AnchorHeadSettings(Settings):
    """The keys of both anchor heads."""

    class_agnostic: Literal[False] = False
    """One score for all classes is not implemented."""
    use_direction_classifier: bool | None = None
    """Builds a branch that tells a box's front from its back. As in OpenPCDet, any value does, even `false`."""
    dir_offset: float = 0.78539
    """The heading at which the first direction bin begins, in radians. Few objects should face that way."""
    dir_limit_offset: float = 0.0
    """Shifts the interval into which a heading is wrapped before its bin is added, as a share of a bin."""
    num_dir_bins: PositiveInt = 2
    """The equal sectors into which the direction branch divides a turn."""
    anchor_generator_config: tuple[AnchorSettings, ...]
    """The anchors of each class."""
    target_assigner_config: AnchorAssignerSettings = AnchorAssignerSettings()
    """How anchors are matched with labels, and how boxes are coded."""
    loss_config: AnchorLossSettings = AnchorLossSettings()
    """The losses."""
