"""The config keys that all second stages share."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, model_validator

from pcdet.config.settings import LowerCaseSettings, Settings, Widths
from pcdet.errors import ConfigError
from pcdet.models.postprocess.settings import Fraction, NmsSettings


class ProposalNmsSettings(NmsSettings):
    """The NMS that reduces the first stage's boxes to RoIs."""

    inert_keys = ("USE_FAST_NMS", "SCORE_THRESH")  # OpenPCDet does not read them either

    multi_classes_nms: Literal[False] = False
    """Proposals of all classes compete in one NMS."""


class NmsPerModeSettings(Settings):
    """How RoIs are picked. Training usually keeps more of them, to draw its sample from."""

    train: ProposalNmsSettings
    """The NMS in training."""
    test: ProposalNmsSettings
    """The NMS in evaluation."""


class RoISamplingSettings(Settings):
    """Which RoIs a second stage learns from, and what their targets are. Each threshold is a 3D IoU with a label."""

    box_coder: Literal["ResidualCoder"] = "ResidualCoder"
    """A box is coded as its residual to the RoI, in the RoI's frame."""
    cls_score_type: Literal["roi_iou", "cls"] = "roi_iou"
    """Between CLS_BG_THRESH and CLS_FG_THRESH the score's target rises with the IoU, or under `cls` is not learnt."""
    roi_per_image: int = Field(default=128, ge=2)
    """The number of RoIs that are sampled from each frame."""
    fg_ratio: Fraction = 0.5
    """The largest share of the sample that is foreground, unless a frame has no background."""
    sample_roi_by_each_class: bool = True
    """Whether a RoI is matched only with labels of its own class."""
    reg_fg_thresh: Fraction = 0.55
    """A RoI above this IoU learns its label's box. From the lower of this and CLS_FG_THRESH, a RoI is foreground."""
    cls_fg_thresh: Fraction = 0.75
    """From this IoU up, the score's target is 1."""
    cls_bg_thresh: Fraction = 0.25
    """Up to this IoU, the score's target is 0."""
    cls_bg_thresh_lo: Fraction = 0.1
    """Background below this IoU is easy, and the rest is hard."""
    hard_bg_ratio: Fraction = 0.8
    """The share of the sampled background that is hard, if there is that much."""

    @model_validator(mode="after")
    def _ordered(self) -> "RoISamplingSettings":
        if self.cls_bg_thresh >= self.cls_fg_thresh:
            raise ValueError("CLS_BG_THRESH must be below CLS_FG_THRESH")
        return self


class RoILossWeightSettings(LowerCaseSettings):
    """The weights of a second stage's losses."""

    inert_keys = ("rcnn_iou3d_weight",)  # of GRID_3D_IOU_LOSS, which OpenPCDet lacks too

    rcnn_cls_weight: NonNegativeFloat = 1.0
    """The weight of the score's loss, in a head that also refines boxes."""
    rcnn_iou_weight: NonNegativeFloat = 1.0
    """The weight of the score's loss, in a head that only scores."""
    rcnn_reg_weight: NonNegativeFloat = 1.0
    """The weight of the loss on the box's residuals."""
    rcnn_corner_weight: NonNegativeFloat = 1.0
    """The weight of the loss on the distances of the box's corners."""
    rcnn_overlap_weight: NonNegativeFloat = 0.0
    """The weight of VirConv's loss on the box's overlap with its label. At 0 it is not computed."""
    code_weights: tuple[float, ...] | None = None
    """A weight for each of the seven residuals. By default all are 1."""


class RoILossSettings(Settings):
    """A second stage's losses."""

    cls_loss: Literal["BinaryCrossEntropy"] = "BinaryCrossEntropy"
    """The score's loss, in a head that also refines boxes."""
    iou_loss: Literal["BinaryCrossEntropy"] = "BinaryCrossEntropy"
    """The score's loss, in a head that only scores."""
    reg_loss: Literal["smooth-l1"] = "smooth-l1"
    """The loss on the box's residuals."""
    corner_loss_regularization: bool = True
    """Whether the distances between the box's corners and the label's are a further loss."""
    grid_3d_iou_loss: Literal[False] = False
    """An IoU loss that some of OpenPCDet's configs mention. It must be off."""
    loss_weights: RoILossWeightSettings = RoILossWeightSettings()
    """The weight of each loss."""


class RoIHeadSettings(Settings):
    """The keys that every second stage has."""

    class_agnostic: Literal[True] = True
    """The head has one score for each RoI, which keeps the class that the first stage gave it."""
    shared_fc: Widths = Field(default=(256, 256), min_length=1)
    """The widths of the layers that turn a RoI's pooled features into one vector."""
    dp_ratio: Fraction = 0.3
    """The rate of the dropout between the fully connected layers."""
    nms_config: NmsPerModeSettings | None = None
    """How RoIs are picked from the first stage's boxes. A centre head picks them itself, and this is then not read."""
    target_config: RoISamplingSettings = RoISamplingSettings()
    """Which RoIs are learnt from, and what their targets are."""
    loss_config: RoILossSettings = RoILossSettings()
    """The losses."""

    def needed_nms(self, training: bool) -> ProposalNmsSettings:
        """The NMS of one mode, for a first stage that does not pick the RoIs itself.

        Raises:
            ConfigError: If the config has none.
        """
        if self.nms_config is None:
            fix = "add it, with an NMS_THRESH under each of TRAIN and TEST"
            raise ConfigError("MODEL.ROI_HEAD.NMS_CONFIG is missing", fix=fix)
        return self.nms_config.train if training else self.nms_config.test


class RefiningHeadSettings(RoIHeadSettings):
    """The keys of a second stage that predicts a box as well as a score."""

    cls_fc: Widths = Field(default=(256, 256), min_length=1)
    """The widths of the hidden layers that lead to the score."""
    reg_fc: Widths = Field(default=(256, 256), min_length=1)
    """The widths of the hidden layers that lead to the box."""
