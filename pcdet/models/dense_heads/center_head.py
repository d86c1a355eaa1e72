from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.blocks import HEAD_NORM, dense_block
from pcdet.models.component import DenseHead, Layout, register
from pcdet.models.dense_heads.centers import CenterAssigner, Centers, find_centers
from pcdet.models.losses import heatmap_focal_loss
from pcdet.models.post_processing import Detections, Fraction, Nms, refuse_nan, suppress

_CHANNELS = {"center": 2, "center_z": 1, "dim": 3, "rot": 2, "vel": 2}  # in the order of a box's code
_PRIOR_LOGIT = -2.19  # a score of 0.1 before training
Maps = dict[str, Tensor]  # by branch: [B, channels, y, x]


class Branch(config.LowerCaseSettings):
    out_channels: PositiveInt
    num_conv: PositiveInt = 2


class Branches(config.Settings):
    head_order: tuple[str, ...] = ("center", "center_z", "dim", "rot")
    head_dict: dict[str, Branch] | None = None  # by default two layers each

    @model_validator(mode="after")
    def _known_branches(self) -> "Branches":
        if list(self.head_order) not in (list(_CHANNELS)[:4], list(_CHANNELS)):
            raise ValueError("HEAD_ORDER must be center, center_z, dim, rot, and optionally vel")
        wanted = {name: _CHANNELS[name] for name in self.head_order}
        if self.head_dict and {name: branch.out_channels for name, branch in self.head_dict.items()} != wanted:
            raise ValueError(f"HEAD_DICT must have these branches and out_channels: {wanted}")
        return self


class LossWeights(config.LowerCaseSettings):
    cls_weight: NonNegativeFloat = 1.0
    loc_weight: NonNegativeFloat = 2.0
    code_weights: tuple[float, ...] | None = None  # by default ones


class Loss(config.Settings):
    loss_weights: LossWeights = LossWeights()


class Selection(config.Settings):
    score_thresh: Fraction = 0.1
    post_center_limit_range: tuple[float, float, float, float, float, float] | None = None
    max_obj_per_sample: PositiveInt = 500
    use_iou_to_rectify_score: Literal[False] = False
    nms_config: Nms

    @model_validator(mode="after")
    def _across_classes(self) -> "Selection":
        if self.nms_config.multi_classes_nms:
            raise ValueError("MULTI_CLASSES_NMS is not implemented here; give each class a head of its own")
        return self


@register("DENSE_HEAD")
class CenterHead(DenseHead):
    """CenterPoint's (Yin, Zhou and Krähenbühl, 2021): for each group of classes, a heatmap and a box at every cell."""

    class Settings(config.Settings):
        class_agnostic: Literal[False] = False
        class_names_each_head: tuple[tuple[str, ...], ...] | None = None  # by default one head for all
        shared_conv_channel: PositiveInt = 64
        use_bias_before_norm: bool = False
        num_hm_conv: PositiveInt = 2
        bn_eps: Literal[None] = None
        bn_mom: Literal[None] = None
        separate_head_cfg: Branches = Branches()
        target_assigner_config: CenterAssigner = CenterAssigner()
        loss_config: Loss = Loss()
        post_processing: Selection

    selects_detections = True
    code_weights: Tensor

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout)
        self.settings, self._order = settings, settings.separate_head_cfg.head_order
        self._labels = _labels_by_head(settings, layout)
        self.register_buffer("code_weights", _code_weights(settings), persistent=False)
        width, bias = settings.shared_conv_channel, settings.use_bias_before_norm

        def hidden(c_in: int) -> nn.Sequential:
            return nn.Sequential(*dense_block(nn.Conv2d(c_in, width, 3, padding=1, bias=bias), HEAD_NORM))

        def branch(channels: int, layers: int) -> nn.Sequential:
            return nn.Sequential(*(hidden(width) for _ in range(layers - 1)), nn.Conv2d(width, channels, 3, padding=1))

        self.shared_conv, self.heads_list = hidden(layout.channels), nn.ModuleList()
        box_branches = settings.separate_head_cfg.head_dict or {
            name: Branch(out_channels=_CHANNELS[name]) for name in self._order
        }
        for labels in self._labels:
            head = nn.ModuleDict({name: branch(own.out_channels, own.num_conv) for name, own in box_branches.items()})
            for conv in (module for module in head.modules() if isinstance(module, nn.Conv2d)):
                nn.init.kaiming_normal_(conv.weight)
                if conv.bias is not None:
                    nn.init.zeros_(conv.bias)
            head["hm"] = branch(len(labels), settings.num_hm_conv)
            nn.init.constant_(head.get_parameter(f"hm.{settings.num_hm_conv - 1}.bias"), _PRIOR_LOGIT)
            self.heads_list.append(head)

    def forward(self, batch: Batch) -> list[Maps]:
        x, dtype = self.shared_conv(batch["spatial_features_2d"]), self.code_weights.dtype  # out of half precision
        return [{name: branch(x).to(dtype) for name, branch in head.named_children()} for head in self.heads_list]

    def centers(self, gt_boxes: Tensor) -> list[Centers]:
        return [
            find_centers(gt_boxes, labels, self.settings.target_assigner_config, self.layout) for labels in self._labels
        ]

    def normalisers(self, gt_boxes: Tensor) -> dict[str, Tensor]:
        counts = {}
        for number, centers in enumerate(self.centers(gt_boxes)):
            counts[f"hm_loss_head_{number}"], counts[f"loc_loss_head_{number}"] = centers.counts()
        return {name: count.clamp(min=1) / len(gt_boxes) for name, count in counts.items()}

    def losses(self, predictions: list[Maps], batch: Batch) -> dict[str, Tensor]:
        gt_boxes, weights, sums = batch["gt_boxes"], self.settings.loss_config.loss_weights, {}
        if gt_boxes.shape[2] < len(self.code_weights):
            raise ConfigError(
                "the head predicts velocities, but the labels have none", fix="take vel out of HEAD_ORDER"
            )
        for number, (maps, centers) in enumerate(zip(predictions, self.centers(gt_boxes), strict=True)):
            heat = heatmap_focal_loss(maps["hm"], centers.heatmap(*maps["hm"].shape[1:]))
            target = centers.codes[..., : len(self.code_weights)]
            known = centers.used[..., None] & target.isfinite()  # a velocity may be unknown
            error = self._codes_at(maps, centers.cells[..., 1] * heat.shape[3] + centers.cells[..., 0]) - target.where(
                known, 0
            )
            sums[f"hm_loss_head_{number}"] = weights.cls_weight * heat.sum()
            sums[f"loc_loss_head_{number}"] = (
                weights.loc_weight * (error.abs() * self.code_weights).where(known, 0).sum()
            )
        per_frame: Mapping[str, Tensor | float] = batch.get("loss_normalisers") or self.normalisers(gt_boxes)
        return {name: total / (per_frame[name] * len(gt_boxes)) for name, total in sums.items()}

    def decode(self, predictions: list[Maps]) -> list[Detections]:
        heads = [self._decode_head(maps, labels) for maps, labels in zip(predictions, self._labels, strict=True)]
        frames = [[torch.cat(parts) for parts in zip(*frame, strict=True)] for frame in zip(*heads, strict=True)]
        return [{"pred_boxes": boxes, "pred_scores": scores, "pred_labels": labels} for boxes, scores, labels in frames]

    def _codes_at(self, maps: Maps, cells: Tensor) -> Tensor:
        """Flat `cells: [B, N]` -> `[B, N, 8 or 10]`."""
        codes = torch.cat([maps[name] for name in self._order], dim=1).flatten(2)
        return codes.gather(2, cells[:, None].expand(-1, codes.shape[1], -1)).mT

    def _decode_head(self, maps: Maps, labels: list[int]) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each frame's boxes, scores and labels. As in OpenPCDet, NMS alone removes a peak's neighbours."""
        selection, grid, (height, width) = self.settings.post_processing, self.layout.grid, maps["hm"].shape[2:]
        logits = refuse_nan(maps["hm"]).flatten(1)
        logits, places = logits.topk(min(selection.max_obj_per_sample, logits.shape[1]))
        cells, classes = places % (height * width), places.new_tensor(labels)[places // (height * width)]
        codes = self._codes_at(maps, cells)
        x, y = (
            (cell + codes[..., axis]) * self.layout.stride * grid.voxel_size[axis] + grid.point_range[axis]
            for axis, cell in enumerate((cells % width, cells // width))
        )
        heading = codes[..., 7:8].atan2(codes[..., 6:7])
        boxes = torch.cat([torch.stack([x, y, codes[..., 2]], -1), codes[..., 3:6].exp(), heading, codes[..., 8:]], -1)
        wanted = logits.sigmoid() > selection.score_thresh
        if selection.post_center_limit_range:
            low, high = boxes.new_tensor(selection.post_center_limit_range).view(2, 3)
            wanted &= ((boxes[..., :3] >= low) & (boxes[..., :3] <= high)).all(-1)
        kept = [suppress(*frame, selection.nms_config) for frame in zip(boxes, logits, wanted, strict=True)]
        return [(boxes[i, rows], logits[i, rows].sigmoid(), classes[i, rows]) for i, rows in enumerate(kept)]


def _labels_by_head(settings: CenterHead.Settings, layout: Layout) -> list[list[int]]:
    """As in OpenPCDet, a head may list classes that are not in use."""
    stated = settings.target_assigner_config.feature_map_stride
    if stated not in (None, layout.stride):
        problem = (
            f"MODEL.DENSE_HEAD has FEATURE_MAP_STRIDE {stated}, but the network's output has stride {layout.stride}"
        )
        raise ConfigError(problem, fix=f"set it to {layout.stride}, or remove it")
    names = layout.class_names
    heads = [
        [names.index(name) + 1 for name in head if name in names] for head in settings.class_names_each_head or [names]
    ]
    if not all(heads) or sorted(label for head in heads for label in head) != list(range(1, len(names) + 1)):
        problem = f"MODEL.DENSE_HEAD.CLASS_NAMES_EACH_HEAD does not divide CLASS_NAMES {list(names)} among the heads"
        raise ConfigError(problem, fix="list each class once, and at least one in each head")
    return heads


def _code_weights(settings: CenterHead.Settings) -> Tensor:
    size = sum(_CHANNELS[name] for name in settings.separate_head_cfg.head_order)
    weights = settings.loss_config.loss_weights.code_weights or (1.0,) * size
    if len(weights) != size:
        raise ConfigError(f"MODEL.DENSE_HEAD has {len(weights)} code_weights", fix=f"give {size}, one for each channel")
    return torch.tensor(weights)
