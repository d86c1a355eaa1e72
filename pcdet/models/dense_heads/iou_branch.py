"""The branch that predicts how well each box fits its object."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.dense_heads.branch import Branch, BranchSettings, MatchedObjects, register_branch
from pcdet.models.layout import Layout
from pcdet.models.postprocess.settings import FractionByClass, for_each_class
from pcdet.ops import boxes_iou_3d
from pcdet.ops.transfers import constant


@register_branch("iou")
class IoU(Branch):
    """Predicts a box's 3D IoU with its object, stretched to run from -1 to 1 (AFDetV2; Hu et al., 2022).

    A heatmap says that an object is there, but not that its box is good. With the IoU in the score, NMS keeps the more
    accurate of two boxes.
    """

    class Settings(BranchSettings):
        """The keys of the branch `iou`."""

        rectify: bool = False
        """Whether a score s becomes s ** (1 - a) * IoU ** a. `POST_PROCESSING.USE_IOU_TO_RECTIFY_SCORE` is the same."""
        rectifier: FractionByClass | None = None
        """The exponent a, or one for each class. `POST_PROCESSING.IOU_RECTIFIER` and `RECTIFIER` are the same."""

    channels = 1
    head_keys: ClassVar[Mapping[str, str]] = {
        "POST_PROCESSING.USE_IOU_TO_RECTIFY_SCORE": "rectify",
        "POST_PROCESSING.IOU_RECTIFIER": "rectifier",
        "RECTIFIER": "rectifier",
    }

    def __init__(self, settings: Settings, layout: Layout, head_settings: config.Settings) -> None:
        super().__init__(settings, layout, head_settings)
        self._exponents: list[float] = []
        if settings.rectify or getattr(head_settings, "iou_branch", False):  # VoxelNeXt's switch for all uses
            if settings.rectifier is None:
                problem = "MODEL.DENSE_HEAD rectifies its scores by the IoU, but has no exponents for that"
                raise ConfigError(problem, fix="set POST_PROCESSING.IOU_RECTIFIER, to 0.68 for example")
            self._exponents = for_each_class(settings.rectifier, layout.class_names, "MODEL.DENSE_HEAD's rectifier")

    def losses(self, output: Tensor, matched: MatchedObjects) -> dict[str, Tensor]:
        iou = boxes_iou_3d(matched.boxes.flatten(0, 1), matched.gt_boxes.flatten(0, 1), aligned=True)
        return {"iou_loss": (output[..., 0] - (2 * iou.view_as(matched.valid) - 1)).abs()}

    def rescore(self, output: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        if not self._exponents:
            return scores
        exponents = constant(self._exponents, like=scores)[labels - 1]
        iou = ((output[:, 0] + 1) / 2).clamp(0, 1)
        return scores ** (1 - exponents) * iou**exponents

    def unmirror(self, output: Tensor, signs: tuple[int, int]) -> Tensor:
        return output
