from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import Component, Layout, register
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.targets.losses import sigmoid_focal_loss
from pcdet.ops import points_in_boxes

_MARGIN = 1e-5  # metres


class Targets(config.Settings):
    gt_extra_width: tuple[float, float, float] = (0.2, 0.2, 0.2)  # keypoints in this shell are ignored


class LossWeights(config.LowerCaseSettings):
    point_cls_weight: NonNegativeFloat = 1.0


class Loss(config.Settings):
    inert_keys = ("LOSS_REG",)  # this head regresses nothing

    loss_weights: LossWeights = LossWeights()


@register("POINT_HEAD")
class PointHeadSimple(Component):
    class Settings(config.Settings):
        class_agnostic: Literal[True] = True
        cls_fc: tuple[PositiveInt, ...] = (256, 256)
        use_point_features_before_fusion: bool = False
        target_config: Targets = Targets()
        loss_config: Loss = Loss()

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout)
        self.settings = settings
        c_in = layout.needed_keypoints("PointHeadSimple")[0 if settings.use_point_features_before_fusion else 1]
        self.cls_layers = fully_connected(c_in, settings.cls_fc).append(nn.Linear((c_in, *settings.cls_fc)[-1], 1))

    def forward(self, batch: Batch) -> Batch:
        before = self.settings.use_point_features_before_fusion
        logits = self.cls_layers(batch["point_features_before_fusion"] if before else batch["point_features"])
        batch["point_logits"] = logits[:, 0].to(batch["keypoints"].dtype)
        return batch

    def labels(self, keypoints: Tensor, gt_boxes: Tensor) -> Tensor:
        """`[B * K]`: 1 in a box, -1 just outside one, else 0."""
        sizes = gt_boxes[..., 3:6].unbind(2)
        wider = torch.stack([a + b for a, b in zip(sizes, self.settings.target_config.gt_extra_width, strict=True)], 2)

        def inside(boxes: Tensor) -> Tensor:
            masks = torch.stack([points_in_boxes(*frame, _MARGIN) for frame in zip(keypoints, boxes, strict=True)])
            return (masks & (gt_boxes[..., -1:] > 0)).any(1).flatten()

        return 2 * inside(gt_boxes).long() - inside(torch.cat([gt_boxes[..., :3], wider, gt_boxes[..., 6:]], 2)).long()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        labels = self.labels(batch["keypoints"], batch["gt_boxes"])
        total = sigmoid_focal_loss(batch["point_logits"], labels > 0).where(labels >= 0, 0).sum()
        weight = self.settings.loss_config.loss_weights.point_cls_weight
        return {"point_loss_cls": weight * total / (labels > 0).sum().clamp(min=1)}
