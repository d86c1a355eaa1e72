"""The settings of `MODEL.POST_PROCESSING`, and of the NMS that heads share with it."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

from pydantic import Field, PositiveInt

from pcdet.config.settings import Settings, one_or_many
from pcdet.errors import ConfigError

Fraction = Annotated[float, Field(ge=0, le=1)]
# One value for all classes, or one for each.
FractionByClass = Annotated[Fraction | tuple[Fraction, ...], one_or_many(Fraction)]
CountByClass = Annotated[PositiveInt | tuple[PositiveInt, ...], one_or_many(PositiveInt)]

Number = TypeVar("Number", int, float)


def for_each_class(given: Number | tuple[Number, ...], class_names: Sequence[str], where: str) -> list[Number]:
    """A value for each class, from the setting at the path `where`.

    Raises:
        ConfigError: If it is a list of another length.
    """
    if not isinstance(given, tuple):
        return [given] * len(class_names)
    if len(given) != len(class_names):
        problem = f"{where} has {len(given)} values, but CLASS_NAMES has {len(class_names)}"
        raise ConfigError(problem, fix="give one for each class, in that order, or a single number for all")
    return list(given)


class NmsSettings(Settings):
    """Non-maximum suppression (NMS): of boxes that overlap from above, only the one with the best score stays."""

    multi_classes_nms: bool = False
    """Whether each class is suppressed on its own. One box can then be reported under several classes."""
    nms_type: Literal["nms_gpu"] = "nms_gpu"
    """OpenPCDet's name for NMS on rotated boxes. It runs on any device."""
    nms_thresh: Fraction
    """A box is dropped if its bird's-eye IoU with a better one is above this."""
    nms_pre_maxsize: PositiveInt = 4096
    """The most boxes that enter NMS, taken by score."""
    nms_post_maxsize: PositiveInt = 500
    """The most boxes that NMS returns."""


class BoxFusionSettings(Settings):
    """Box fusion: boxes that nearly coincide are averaged, where NMS would keep only the best."""

    join_iou: float = Field(default=0.85, gt=0, le=1)
    """A box joins a cluster if its bird's-eye IoU with the cluster's best box is at least this."""
    drop_iou: float = Field(default=0.03, gt=0, le=1)
    """A box that joins no cluster is dropped if its bird's-eye IoU with a cluster's best box is at least this."""


class PostProcessingSettings(Settings):
    """How the last stage's boxes become detections, and how those are measured."""

    inert_keys = ("MULTI_CLASSES_NMS",)  # it is read in NMS_CONFIG only, in OpenPCDet too

    recall_thresh_list: tuple[Fraction, ...] = (0.3, 0.5, 0.7)
    """The 3D IoUs at which evaluation reports the share of labelled boxes that were found."""
    score_thresh: Fraction = 0.1
    """Boxes that score less are dropped."""
    output_raw_score: bool = False
    """Whether the detections' scores are logits, and not probabilities."""
    eval_metric: str = "kitti"
    """A registered benchmark, such as `lidar`, which suits any data set. `kitti`, `nuscenes` and `lyft` all mean the
    data set's own metric, as in OpenPCDet. On Waymo and Argoverse 2, stating the key adds OpenPCDet's own figures."""
    nms_config: NmsSettings | None = None
    """The NMS. It is not needed with `BOX_FUSION`, or after a head that selects its own detections."""
    box_fusion: BoxFusionSettings | None = None
    """If given, overlapping boxes are averaged, and there is no NMS."""

    def needed_nms(self) -> NmsSettings:
        """The NMS, for a model that cannot do without one.

        Raises:
            ConfigError: If the config has none.
        """
        if self.nms_config is None:
            raise ConfigError("MODEL.POST_PROCESSING.NMS_CONFIG is missing", fix="add it, with an NMS_THRESH")
        return self.nms_config
