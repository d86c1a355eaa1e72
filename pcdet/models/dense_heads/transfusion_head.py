from collections import OrderedDict
from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import DenseHead, Layout, register
from pcdet.models.dense_heads.branches import Branches, with_prior
from pcdet.models.dense_heads.query_decoder import QueryDecoder
from pcdet.models.postprocess.selection import Detections, Fraction, refuse_nan
from pcdet.models.targets.centers import Centers, HeatmapSettings, centred_within, decode_centers, find_centers
from pcdet.models.targets.hungarian import Costs, assign, matching_costs
from pcdet.models.targets.losses import code_error, code_weights, heatmap_focal_loss, label_boxes, sigmoid_focal_loss

_BRANCH_WIDTH = 64
_SMALL_CLASSES = {"nuScenes": (8, 9), "Waymo": (1, 2), None: ()}  # neighbouring cells can each hold one of these


class QueryBranches(Branches):
    names = ("center", "height", "dim", "rot", "vel")


class Assigner(HeatmapSettings):
    dataset: Literal["nuScenes", "Waymo", None] = None
    hungarian_assigner: Costs = Costs()


class LossWeights(config.LowerCaseSettings):
    hm_weight: NonNegativeFloat = 1.0
    cls_weight: NonNegativeFloat = 1.0
    bbox_weight: NonNegativeFloat = 0.25
    code_weights: tuple[float, ...] | None = None  # by default ones


class Focal(config.LowerCaseSettings):
    use_sigmoid: Literal[True] = True
    alpha: Fraction = 0.25
    gamma: NonNegativeFloat = 2.0


class Loss(config.Settings):
    loss_weights: LossWeights = LossWeights()
    loss_cls: Focal = Focal()


class Selection(config.Settings):
    score_thresh: Fraction = 0.0
    post_center_range: tuple[float, float, float, float, float, float] | None = None


class QueryPredictions(NamedTuple):
    heatmap: Tensor  # [B, classes, y, x] logits
    classes: Tensor  # [B, Q] int64, from 0: of the peak that became the query
    heat: Tensor  # [B, Q]: that peak's score
    origins: Tensor  # [B, Q, 2]: x and y of its cell's middle, in cells
    logits: Tensor  # [B, Q, classes]
    codes: Tensor  # [B, Q, 8 or 10], as `Centers.codes`


@register("DENSE_HEAD")
class TransFusionHead(DenseHead):
    """TransFusion-L's (Bai et al., 2022): a heatmap's peaks become queries, and each gives one box. There is no NMS."""

    class Settings(config.Settings):
        class_agnostic: Literal[False] = False
        num_classes: PositiveInt | None = None  # worked out if absent, and checked if present
        num_proposals: int = Field(default=200, ge=2)
        hidden_channel: PositiveInt = 128
        num_heads: PositiveInt = 8
        ffn_channel: PositiveInt = 256
        nms_kernel_size: Literal[1, 3, 5, 7] = 3
        dropout: Fraction = 0.1
        bn_momentum: Fraction = 0.1
        activation: Literal["relu", "gelu"] = "relu"
        use_bias_before_norm: bool = False
        num_hm_conv: PositiveInt = 2
        separate_head_cfg: QueryBranches = QueryBranches()
        target_assigner_config: Assigner = Assigner()
        loss_config: Loss = Loss()
        post_processing: Selection = Selection()

        @model_validator(mode="after")
        def _equal_heads(self) -> "TransFusionHead.Settings":
            if self.hidden_channel % self.num_heads:
                raise ValueError("HIDDEN_CHANNEL must be a multiple of NUM_HEADS")
            return self

    selects_detections = True
    code_weights: Tensor
    is_small: Tensor

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout)
        classes, width, bias = len(layout.class_names), settings.hidden_channel, settings.use_bias_before_norm
        if settings.num_classes not in (None, classes):
            raise ConfigError(f"MODEL.DENSE_HEAD.NUM_CLASSES is not the {classes} of CLASS_NAMES", fix="remove the key")
        settings.target_assigner_config.check_stride(layout)
        self.settings, branches = settings, settings.separate_head_cfg
        self.queries = min(settings.num_proposals, classes * layout.map_size[0] * layout.map_size[1])
        weights = code_weights(settings.loss_config.loss_weights.code_weights, sum(branches.channels.values()))
        self.register_buffer("code_weights", _sine_and_cosine_swapped(weights), persistent=False)
        small = _SMALL_CLASSES[settings.target_assigner_config.dataset]
        self.register_buffer("is_small", torch.tensor([n in small for n in range(classes)]), persistent=False)

        def stack(channels: int, layers: int) -> nn.Sequential:
            *inputs, last = width, *[_BRANCH_WIDTH] * (layers - 1)
            convs = (nn.Conv1d(c_in, _BRANCH_WIDTH, 1, bias=bias) for c_in in inputs)
            hidden = [nn.Sequential(conv, nn.BatchNorm1d(_BRANCH_WIDTH), nn.ReLU()) for conv in convs]
            return nn.Sequential(*hidden, nn.Conv1d(last, channels, 1))

        self.shared_conv = nn.Conv2d(layout.channels, width, 3, padding=1)
        block = OrderedDict(
            conv=nn.Conv2d(width, width, 3, padding=1, bias=bias), bn=nn.BatchNorm2d(width), relu=nn.ReLU()
        )
        self.heatmap_head = nn.Sequential(nn.Sequential(block), nn.Conv2d(width, classes, 3, padding=1))
        self.class_encoding = nn.Conv1d(classes, width, 1)
        activation = nn.GELU() if settings.activation == "gelu" else nn.ReLU()
        self.decoder = QueryDecoder(width, settings.num_heads, settings.ffn_channel, settings.dropout, activation)
        self.prediction_head = branches.build(stack)
        self.prediction_head["heatmap"] = with_prior(stack(classes, settings.num_hm_conv))
        for norm in (module for module in self.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)):
            norm.momentum = settings.bn_momentum

    def forward(self, batch: Batch) -> QueryPredictions:
        x, dtype = self.shared_conv(batch["spatial_features_2d"]), self.code_weights.dtype  # out of half precision
        heatmap, (frames, channels, height, width) = self.heatmap_head(x).to(dtype), x.shape
        heat, places = self._peaks(heatmap.detach().sigmoid()).flatten(1).topk(self.queries)
        classes, cells = places // (height * width), (places % (height * width))[:, None]

        cell = torch.arange(height * width, device=x.device)
        cell_xy = (torch.stack([cell % width, cell // width]).to(dtype) + 0.5).expand(frames, -1, -1)
        query_xy = cell_xy.gather(2, cells.expand(-1, 2, -1))
        one_hot = classes[:, None] == torch.arange(heatmap.shape[1], device=x.device)[:, None]
        queries = x.flatten(2).gather(2, cells.expand(-1, channels, -1)) + self.class_encoding(one_hot.to(dtype))
        queries = self.decoder(queries, x.flatten(2), query_xy, cell_xy)

        outputs = {name: branch(queries).mT.to(dtype) for name, branch in self.prediction_head.items()}
        codes = torch.cat([outputs[name] for name in self.settings.separate_head_cfg.channels], dim=2)
        return QueryPredictions(
            heatmap, classes, heat, query_xy.mT, outputs["heatmap"], _sine_and_cosine_swapped(codes)
        )

    def _peaks(self, heat: Tensor) -> Tensor:
        """Zero wherever a cell is not the highest of a whole window."""
        size = self.settings.nms_kernel_size
        highest = nn.functional.pad(nn.functional.max_pool2d(heat, size, stride=1), (size // 2,) * 4)
        return heat * ((heat == highest) | self.is_small[:, None, None])

    def centers(self, gt_boxes: Tensor) -> Centers:
        labels = label_boxes(gt_boxes, self.settings.separate_head_cfg.box_columns)
        return find_centers(labels, self.settings.target_assigner_config, self.layout)

    def match(self, predictions: QueryPredictions, centers: Centers) -> Tensor:
        """Each query's row of `centers`, or -1: `[B, Q]`."""
        boxes = decode_centers(predictions.codes.detach(), predictions.origins, self.layout)
        labels = decode_centers(centers.codes(centers.positions), centers.positions, self.layout)
        costs, grid = self.settings.target_assigner_config.hungarian_assigner, self.layout.grid
        return assign(matching_costs(boxes, predictions.logits, labels, centers.classes, costs, grid), centers.used)

    def normalisers(self, gt_boxes: Tensor) -> dict[str, Tensor]:
        centers = self.centers(gt_boxes)
        matches = centers.used.sum(1).clamp(max=self.queries).sum()
        counts = {"loss_heatmap": centers.peaks().sum(), "loss_cls": matches, "loss_bbox": matches}
        return {name: count.clamp(min=1) / len(gt_boxes) for name, count in counts.items()}

    def losses(self, predictions: QueryPredictions, batch: Batch) -> dict[str, Tensor]:
        gt_boxes, (heatmap, _, _, origins, logits, codes) = batch["gt_boxes"], predictions
        weights, focal = self.settings.loss_config.loss_weights, self.settings.loss_config.loss_cls
        centers = self.centers(gt_boxes)
        rows = self.match(predictions, centers)
        frames = torch.arange(len(rows), device=rows.device)[:, None]
        own, matched = Centers(*(values[frames, rows] for values in centers)), (rows >= 0)[..., None]
        is_class = matched & (own.classes[..., None] == torch.arange(logits.shape[2], device=rows.device))
        error = code_error(codes, own.codes(origins)).abs() * self.code_weights
        sums = {
            "loss_heatmap": weights.hm_weight * heatmap_focal_loss(heatmap, centers.heatmap(*heatmap.shape[1:])).sum(),
            "loss_cls": weights.cls_weight * sigmoid_focal_loss(logits, is_class, focal.alpha, focal.gamma).sum(),
            "loss_bbox": weights.bbox_weight * error.where(matched, 0).sum(),
        }
        per_frame: Mapping[str, Tensor | float] = batch.get("loss_normalisers") or self.normalisers(gt_boxes)
        return {name: total / (per_frame[name] * len(gt_boxes)) for name, total in sums.items()}

    def decode(self, predictions: QueryPredictions) -> list[Detections]:
        selection, labels = self.settings.post_processing, predictions.classes + 1
        scores = refuse_nan(predictions.logits).gather(2, labels[..., None] - 1)[..., 0].sigmoid() * predictions.heat
        boxes = decode_centers(predictions.codes, predictions.origins, self.layout)
        wanted = (scores > selection.score_thresh) & centred_within(boxes, selection.post_center_range)
        return [
            {"pred_boxes": boxes[i, kept], "pred_scores": scores[i, kept], "pred_labels": labels[i, kept]}
            for i, kept in enumerate(wanted & boxes.isfinite().all(2))
        ]


def _sine_and_cosine_swapped(codes: Tensor) -> Tensor:
    """This head's layers and `code_weights` have the sine first."""
    return torch.cat([codes[..., :6], codes[..., 6:8].flip(-1), codes[..., 8:]], dim=-1)
