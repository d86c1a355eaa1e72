"""The settings of the centre heads."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from pcdet.config import settings as config
from pcdet.models.dense_heads.branch_set import BranchedHeadSettings
from pcdet.models.layers.blocks import HEAD_NORM
from pcdet.models.postprocess.settings import CountByClass, Fraction, FractionByClass
from pcdet.models.targets.centers import Bounds, HeatmapSettings


class CenterAssignerSettings(HeatmapSettings):
    """How labels become the targets of a centre head."""

    inert_keys = ("DENSE_REG",)

    num_max_objs: PositiveInt = 500
    """The most objects that a group of classes learns in a frame. Further ones are left out."""


class CenterLossWeightSettings(config.LowerCaseSettings):
    """The weights of a centre head's losses."""

    cls_weight: NonNegativeFloat = 1.0
    """The weight of the heatmap's focal loss."""
    loc_weight: NonNegativeFloat = 2.0
    """The weight of the box code's L1 loss."""
    iou_weight: NonNegativeFloat | None = None
    """The weight of `IOU_REG_LOSS`. By default it is `loc_weight`."""
    code_weights: tuple[float, ...] | None = None
    """A further weight for each of the code's 8 values, or 10 with velocities. By default all are 1."""


class CenterLossSettings(config.Settings):
    """A centre head's losses."""

    loss_weights: CenterLossWeightSettings = CenterLossWeightSettings()
    """The weight of each loss."""


class CenterNmsSettings(config.Settings):
    """A centre head's NMS. Where each class has its own, a key may list a value for each of CLASS_NAMES."""

    multi_classes_nms: bool = False
    """It must be off, since a box has only one class here."""
    nms_type: Literal["nms_gpu", "class_specific_nms"] = "nms_gpu"
    """Whether the NMS runs across the classes of a group, or for each class on its own. Both run on any device."""
    nms_thresh: FractionByClass
    """A box is dropped if its bird's-eye IoU with a better one is above this."""
    nms_pre_maxsize: CountByClass = 4096
    """The most boxes that enter NMS, taken by score."""
    nms_post_maxsize: CountByClass = 500
    """The most boxes that NMS returns. As in OpenPCDet, `class_specific_nms` returns all."""
    score_thresh: FractionByClass | None = None
    """Under `class_specific_nms`, a box takes part only if its rectified score is above this."""

    @model_validator(mode="after")
    def _one_class_for_each_box(self) -> "CenterNmsSettings":
        if self.multi_classes_nms:
            raise ValueError("MULTI_CLASSES_NMS is not implemented here; use NMS_TYPE: class_specific_nms")
        return self


class CenterPostProcessingSettings(config.Settings):
    """How a centre head selects its detections. Each group of classes does so on its own."""

    score_thresh: Fraction = 0.1
    """A box is kept only if its heatmap score is above this."""
    post_center_limit_range: Bounds | None = None
    """Boxes whose centre is outside are dropped: the lowest x, y and z, then the highest, in metres."""
    max_obj_per_sample: PositiveInt = 500
    """How many of a frame's highest heatmap scores become boxes."""
    use_iou_to_rectify_score: bool = False
    """Whether the branch `iou` corrects the scores, by the exponents in `IOU_RECTIFIER`."""
    nms_config: CenterNmsSettings
    """The NMS."""

    @model_validator(mode="after")
    def _has_the_branch(self) -> "CenterPostProcessingSettings":
        if self.use_iou_to_rectify_score:  # the branch would have taken the key
            raise ValueError("USE_IOU_TO_RECTIFY_SCORE needs an entry `iou` in SEPARATE_HEAD_CFG.HEAD_DICT")
        return self


class CenterHeadSettings(BranchedHeadSettings):
    """The keys of all centre heads."""

    class_agnostic: Literal[False] = False
    """One score for all classes is not implemented."""
    class_names_each_head: tuple[tuple[str, ...], ...] | None = None
    """The groups of classes, each of which gets branches of its own. By default all classes are one group."""
    input_features: PositiveInt | None = None
    """The channels of the backbone's output. It is worked out if absent, and checked if present."""
    bn_eps: PositiveFloat | None = None
    """The epsilon of the head's BatchNorm layers. By default it is 1e-5."""
    bn_mom: Fraction | None = None
    """Their momentum. By default it is 0.1."""
    target_assigner_config: CenterAssignerSettings = CenterAssignerSettings()
    """How labels become targets."""
    iou_reg_loss: bool = False
    """Whether the boxes also learn from their distance-IoU with the labels."""
    loss_config: CenterLossSettings = CenterLossSettings()
    """The losses' weights."""
    post_processing: CenterPostProcessingSettings
    """How the head selects its detections, or the RoIs of a second stage."""

    @property
    def norm(self) -> dict[str, Any]:
        """The options of the head's BatchNorm layers."""
        given = {"eps": self.bn_eps, "momentum": self.bn_mom}
        return HEAD_NORM | {name: value for name, value in given.items() if value is not None}

    @property
    def has_iou_reg_loss(self) -> bool:
        """Whether any key asks for that loss."""
        return self.iou_reg_loss

    @property
    def has_nms_by_class(self) -> bool:
        """Whether a key other than `NMS_TYPE` asks for that."""
        return False
