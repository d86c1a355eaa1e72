"""The settings of `TransFusionHead`."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from pcdet.config.settings import LowerCaseSettings, Settings
from pcdet.models.dense_heads.branch_set import BranchedHeadSettings, SeparateHeadSettings
from pcdet.models.postprocess.settings import Fraction
from pcdet.models.targets.centers import Bounds, HeatmapSettings
from pcdet.models.targets.hungarian import HungarianSettings


class QueryBranchSettings(SeparateHeadSettings):
    """The branches that run on each query. Here the centre's z is named `height`."""

    code_order = ("center", "height", "dim", "rot", "vel")
    heatmap_name = "heatmap"


class QueryAssignerSettings(HeatmapSettings):
    """How labels become the heatmap's target, and how they are matched with the queries."""

    dataset: Literal["nuScenes", "Waymo", None] = None
    """Whose classes these are. That data set's small classes may have queries in neighbouring cells."""
    hungarian_assigner: HungarianSettings = HungarianSettings()
    """The costs of the matching."""


class QueryLossWeightSettings(LowerCaseSettings):
    """The weights of TransFusion's losses."""

    hm_weight: NonNegativeFloat = 1.0
    """The weight of the heatmap's focal loss."""
    cls_weight: NonNegativeFloat = 1.0
    """The weight of the queries' focal loss."""
    bbox_weight: NonNegativeFloat = 0.25
    """The weight of the box code's L1 loss."""
    code_weights: tuple[float, ...] | None = None
    """A further weight for each of the code's 8 or 10 values, with the sine before the cosine. By default all are 1."""


class FocalLossSettings(LowerCaseSettings):
    """The focal loss of the queries' classes."""

    use_sigmoid: Literal[True] = True
    """Each class has a sigmoid of its own. A softmax is not implemented."""
    alpha: Fraction = 0.25
    """The weight of a positive. A negative has one minus this."""
    gamma: NonNegativeFloat = 2.0
    """The focal exponent. The higher it is, the less an easy example counts."""


class QueryLossSettings(Settings):
    """TransFusion's losses."""

    loss_weights: QueryLossWeightSettings = QueryLossWeightSettings()
    """The weight of each loss."""
    loss_cls: FocalLossSettings = FocalLossSettings()
    """The shape of the queries' focal loss."""


class QueryPostProcessingSettings(Settings):
    """Which queries become detections. There is no NMS."""

    score_thresh: Fraction = 0.0
    """A box is kept only if its score is above this."""
    post_center_range: Bounds | None = None
    """Boxes whose centre is outside are dropped: the lowest x, y and z, then the highest, in metres."""


class TransFusionSettings(BranchedHeadSettings):
    """The keys of `TransFusionHead`."""

    class_agnostic: Literal[False] = False
    """One score for all classes is not implemented."""
    num_classes: PositiveInt | None = None
    """The number of classes. It is worked out if absent, and checked if present."""
    num_proposals: int = Field(default=200, ge=2)
    """The queries in a frame, and so the most detections."""
    hidden_channel: PositiveInt = 128
    """The channels of the map and of the queries. It must be a multiple of `NUM_HEADS`."""
    num_heads: PositiveInt = 8
    """The decoder's attention heads."""
    ffn_channel: PositiveInt = 256
    """The hidden channels of the decoder's feed-forward network."""
    nms_kernel_size: Literal[1, 3, 5, 7] = 3
    """A cell can become a query only if it is the highest in a window this many cells wide."""
    dropout: Fraction = 0.1
    """The probability of the decoder's dropouts."""
    bn_momentum: Fraction = 0.1
    """The momentum of the head's BatchNorm layers."""
    activation: Literal["relu", "gelu"] = "relu"
    """The activation of the decoder's feed-forward network."""
    separate_head_cfg: QueryBranchSettings = QueryBranchSettings()
    """The branches that run on each query, beside that of its class scores."""
    target_assigner_config: QueryAssignerSettings = QueryAssignerSettings()
    """How labels become targets."""
    loss_config: QueryLossSettings = QueryLossSettings()
    """The losses."""
    post_processing: QueryPostProcessingSettings = QueryPostProcessingSettings()
    """Which queries become detections."""

    @model_validator(mode="after")
    def _equal_heads(self) -> "TransFusionSettings":
        if self.hidden_channel % self.num_heads:
            raise ValueError("HIDDEN_CHANNEL must be a multiple of NUM_HEADS")
        return self
