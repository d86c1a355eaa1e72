"""The head that turns a heatmap's peaks into queries, and each query into a box."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import DenseHead, register
from pcdet.models.dense_heads.branch_set import BranchSet, joined
from pcdet.models.dense_heads.query_decoder import QueryDecoder
from pcdet.models.dense_heads.transfusion_settings import TransFusionSettings
from pcdet.models.layout import Layout
from pcdet.models.postprocess.selection import Detections
from pcdet.models.targets.centers import Centers, centred_within, decode_centers, find_centers
from pcdet.models.targets.hungarian import UNMATCHED, assign, matching_costs
from pcdet.models.targets.losses import code_error, code_weights, heatmap_focal_loss, label_boxes, sigmoid_focal_loss

_BRANCH_WIDTH = 64
_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU}
_SMALL_CLASSES = {"nuScenes": (8, 9), "Waymo": (1, 2), None: ()}  # neighbouring cells can each hold one of these


class QueryPredictions(NamedTuple):
    """The heatmap, and what each of its Q highest peaks became.

    Attributes:
        heatmap: `[B, classes, y, x]` logits.
        classes: `[B, Q]` int64, counted from 0: the class of each query's peak.
        heat: `[B, Q]`: that peak's score.
        origins: `[B, Q, 2]`: the x and y of the middle of its cell, in cells.
        logits: `[B, Q, classes]`.
        codes: `[B, Q, 8 or 10]`, as `Centers.codes`.
        extra_outputs: Each extra branch's `[B, Q, channels]`, by its name.
    """

    heatmap: Tensor
    classes: Tensor
    heat: Tensor
    origins: Tensor
    logits: Tensor
    codes: Tensor
    extra_outputs: dict[str, Tensor]


@register("DENSE_HEAD")
class TransFusionHead(DenseHead):
    """Detects objects with a transformer decoder (TransFusion-L; Bai et al., 2022).

    A heatmap's highest peaks become queries. They start near objects, so one decoder layer is enough. Each query then
    gives one box. Training matches queries with labels one to one, which teaches duplicates to score low, and so there
    is no NMS.

    It reads `spatial_features_2d`, `[B, C, y, x]`, and predicts `[B, NUM_PROPOSALS, channels]` for each branch.
    """

    Settings = TransFusionSettings

    needs = ("spatial_features_2d",)
    selects_detections = True
    code_weights: Tensor
    is_small: Tensor

    def __init__(self, settings: TransFusionSettings, layout: Layout) -> None:
        super().__init__(layout)
        classes = len(layout.class_names)
        if settings.num_classes not in (None, classes):
            raise ConfigError(f"MODEL.DENSE_HEAD.NUM_CLASSES is not the {classes} of CLASS_NAMES", fix="remove the key")
        settings.target_assigner_config.check_stride(layout)
        self.settings = settings
        self.branches = BranchSet(settings, layout)
        self.queries = min(settings.num_proposals, classes * layout.map_size[0] * layout.map_size[1])

        weights = code_weights(settings.loss_config.loss_weights.code_weights, self.branches.code_size)
        self.register_buffer("code_weights", _swap_sine_and_cosine(weights), persistent=False)
        small_classes = _SMALL_CLASSES[settings.target_assigner_config.dataset]
        is_small = torch.tensor([index in small_classes for index in range(classes)])
        self.register_buffer("is_small", is_small, persistent=False)

        width = settings.hidden_channel
        activation = _ACTIVATIONS[settings.activation]()
        self.shared_conv = nn.Conv2d(layout.channels, width, 3, padding=1)
        self.heatmap_head = self._heatmap_layers(classes)
        self.class_encoding = nn.Conv1d(classes, width, 1)
        self.decoder = QueryDecoder(width, settings.num_heads, settings.ffn_channel, settings.dropout, activation)
        self.prediction_head = self.branches.build_layers(self._branch_layers, classes, kaiming=False)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.momentum = settings.bn_momentum

    def _heatmap_layers(self, classes: int) -> nn.Sequential:
        width = self.settings.hidden_channel
        conv = nn.Conv2d(width, width, 3, padding=1, bias=self.settings.use_bias_before_norm)
        block = nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(width), relu=nn.ReLU()))
        return nn.Sequential(block, nn.Conv2d(width, classes, 3, padding=1))

    def _branch_layers(self, out_channels: int, layers: int) -> nn.Sequential:
        """A small network on each query: `[B, C, Q]` -> `[B, out_channels, Q]`."""
        hidden = []
        in_channels = self.settings.hidden_channel
        for _ in range(layers - 1):
            conv = nn.Conv1d(in_channels, _BRANCH_WIDTH, 1, bias=self.settings.use_bias_before_norm)
            hidden.append(nn.Sequential(conv, nn.BatchNorm1d(_BRANCH_WIDTH), nn.ReLU()))
            in_channels = _BRANCH_WIDTH
        return nn.Sequential(*hidden, nn.Conv1d(in_channels, out_channels, 1))

    def forward(self, batch: Batch) -> QueryPredictions:
        """Find the peaks, make a query of each, refine the queries, and run the branches on them."""
        full_precision = self.code_weights.dtype
        features = self.shared_conv(batch["spatial_features_2d"])
        frames, channels, height, width = features.shape

        heatmap = self.heatmap_head(features).to(full_precision)
        heat, places = self._peaks(heatmap.detach().sigmoid()).flatten(1).topk(self.queries)
        classes = places // (height * width)
        query_cells = (places % (height * width))[:, None]

        cells = torch.arange(height * width, device=features.device)
        cell_xy = torch.stack([cells % width, cells // width]).to(full_precision) + 0.5
        cell_xy = cell_xy.expand(frames, -1, -1)
        query_xy = cell_xy.gather(2, query_cells.expand(-1, 2, -1))

        # A query starts as its cell's features, plus an embedding of its peak's class.
        one_hot = classes[:, None] == torch.arange(heatmap.shape[1], device=features.device)[:, None]
        queries = features.flatten(2).gather(2, query_cells.expand(-1, channels, -1))
        queries = queries + self.class_encoding(one_hot.to(full_precision))
        queries = self.decoder(queries, features.flatten(2), query_xy, cell_xy)

        outputs = {name: layers(queries).mT.to(full_precision) for name, layers in self.prediction_head.items()}
        return QueryPredictions(
            heatmap=heatmap,
            classes=classes,
            heat=heat,
            origins=query_xy.mT,
            logits=self.branches.logits(outputs),
            codes=_swap_sine_and_cosine(self.branches.codes(outputs)),
            extra_outputs={name: outputs[name] for name in self.branches.extra},
        )

    def _peaks(self, scores: Tensor) -> Tensor:
        """`scores: [B, classes, y, x]`, but zero wherever a cell is not the highest of a whole window."""
        size = self.settings.nms_kernel_size
        highest = functional.pad(functional.max_pool2d(scores, size, stride=1), (size // 2,) * 4)
        return scores * ((scores == highest) | self.is_small[:, None, None])

    def centers(self, gt_boxes: Tensor) -> Centers:
        """The labels, as points on the map."""
        gt_boxes = label_boxes(gt_boxes, self.settings.separate_head_cfg.box_columns)
        return find_centers(gt_boxes, self.settings.target_assigner_config, self.layout)

    def match(self, predictions: QueryPredictions, centers: Centers) -> Tensor:
        """`[B, Q]`: each query's row of `centers`, or `UNMATCHED`."""
        boxes = decode_centers(predictions.codes.detach(), predictions.origins, self.layout)
        gt_boxes = decode_centers(centers.codes(centers.positions), centers.positions, self.layout)
        settings = self.settings.target_assigner_config.hungarian_assigner
        costs = matching_costs(boxes, predictions.logits, gt_boxes, centers.classes, settings, self.layout.grid)
        return assign(costs, centers.used)

    def normalisers(self, gt_boxes: Tensor) -> dict[str, Tensor]:
        """The heatmap's peaks and the matched queries in an average frame."""
        centers = self.centers(gt_boxes)
        matches = centers.used.sum(1).clamp(max=self.queries).sum()
        counts = {"loss_heatmap": centers.peaks().sum(), "loss_cls": matches, "loss_bbox": matches}
        return {name: count.clamp(min=1) / len(gt_boxes) for name, count in counts.items()}

    def losses(self, predictions: QueryPredictions, batch: Batch) -> dict[str, Tensor]:
        """The heatmap's loss for each peak, and the class's, the box's and the extra branches' for each match."""
        gt_boxes = batch["gt_boxes"]
        centers = self.centers(gt_boxes)
        rows = self.match(predictions, centers)
        objects = centers.take(rows)
        is_matched = rows != UNMATCHED

        sums = {
            "loss_heatmap": self._heatmap_loss(predictions.heatmap, centers),
            "loss_cls": self._class_loss(predictions.logits, objects, is_matched),
            "loss_bbox": self._box_loss(predictions, objects, is_matched),
        }
        extra_sums = {}
        if self.branches.extra:
            matched = self.branches.matched(predictions.codes, predictions.origins, objects, is_matched)
            extra_sums = self.branches.extra_losses(predictions.extra_outputs, matched)

        frames = len(gt_boxes)
        per_frame: Mapping[str, Tensor | float] = batch.get("loss_normalisers") or self.normalisers(gt_boxes)
        terms = {name: total / (per_frame[name] * frames) for name, total in sums.items()}
        extra_terms = {name: total / (per_frame["loss_bbox"] * frames) for name, total in extra_sums.items()}
        return joined(terms, extra_terms)

    def _heatmap_loss(self, logits: Tensor, centers: Centers) -> Tensor:
        target = centers.heatmap(*logits.shape[1:])
        return self.settings.loss_config.loss_weights.hm_weight * heatmap_focal_loss(logits, target).sum()

    def _class_loss(self, logits: Tensor, objects: Centers, is_matched: Tensor) -> Tensor:
        """A query without a match should score low in every class."""
        settings = self.settings.loss_config
        all_classes = torch.arange(logits.shape[2], device=logits.device)
        is_target = is_matched[..., None] & (objects.classes[..., None] == all_classes)
        losses = sigmoid_focal_loss(logits, is_target, settings.loss_cls.alpha, settings.loss_cls.gamma)
        return settings.loss_weights.cls_weight * losses.sum()

    def _box_loss(self, predictions: QueryPredictions, objects: Centers, is_matched: Tensor) -> Tensor:
        errors = code_error(predictions.codes, objects.codes(predictions.origins)).abs() * self.code_weights
        return self.settings.loss_config.loss_weights.bbox_weight * errors.where(is_matched[..., None], 0).sum()

    def decode(self, predictions: QueryPredictions) -> list[Detections]:
        """A query keeps its peak's class, and scores the product of its own score for that class and the peak's."""
        settings = self.settings.post_processing
        class_logits = predictions.logits.gather(2, predictions.classes[..., None])[..., 0]
        scores = class_logits.sigmoid() * predictions.heat
        boxes = decode_centers(predictions.codes, predictions.origins, self.layout)
        wanted = (scores > settings.score_thresh) & centred_within(boxes, settings.post_center_range)
        wanted &= boxes.isfinite().all(2)

        labels = predictions.classes + 1
        has_nan = predictions.logits.isnan().any()
        if self.branches.extra:
            outputs = {name: output.flatten(0, 1) for name, output in predictions.extra_outputs.items()}
            scores = self.branches.rescore(outputs, scores.flatten(), labels.flatten()).view_as(labels)
            has_nan |= (scores.isnan() & wanted).any()
        return self.branches.detections(predictions.extra_outputs, boxes, scores, labels, wanted, has_nan)


def _swap_sine_and_cosine(codes: Tensor) -> Tensor:
    """This head's layers and `code_weights` have the sine first, and `Centers.codes` the cosine."""
    return torch.cat([codes[..., :6], codes[..., 6:8].flip(-1), codes[..., 8:]], dim=-1)
