"""The blocks within a centre head's settings."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from pcdet.config import settings as config
from pcdet.models.postprocess.settings import Fraction, NmsSettings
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
    code_weights: tuple[float, ...] | None = None
    """A further weight for each of the code's 8 values, or 10 with velocities. By default all are 1."""


class CenterLossSettings(config.Settings):
    """A centre head's losses."""

    loss_weights: CenterLossWeightSettings = CenterLossWeightSettings()
    """The weight of each loss."""


class CenterPostProcessingSettings(config.Settings):
    """How a centre head selects its detections. Each group of classes does so on its own."""

    score_thresh: Fraction = 0.1
    """A box is kept only if its heatmap score is above this."""
    post_center_limit_range: Bounds | None = None
    """Boxes whose centre is outside are dropped: the lowest x, y and z, then the highest, in metres."""
    max_obj_per_sample: PositiveInt = 500
    """How many of a frame's highest heatmap scores become boxes."""
    use_iou_to_rectify_score: Literal[False] = False
    """Correcting the scores by a predicted IoU is not implemented."""
    nms_config: NmsSettings
    """The NMS, which runs across the classes of a group."""

    @model_validator(mode="after")
    def _across_classes(self) -> "CenterPostProcessingSettings":
        if self.nms_config.multi_classes_nms:
            raise ValueError("MULTI_CLASSES_NMS is not implemented here; give each class a head of its own")
        return self
