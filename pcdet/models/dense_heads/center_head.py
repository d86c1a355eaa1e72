from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import DenseHead, Layout, register
from pcdet.models.dense_heads.branches import Branches, with_prior
from pcdet.models.layers.blocks import HEAD_NORM, dense_block, kaiming_
from pcdet.models.postprocess.selection import Candidates, Detections, Fraction, Nms, refuse_nan, suppress
from pcdet.models.targets.centers import Centers, HeatmapSettings, centred_within, decode_centers, find_centers
from pcdet.models.targets.losses import code_error, code_weights, heatmap_focal_loss, label_boxes


class CenterAssigner(HeatmapSettings):
    num_max_objs: PositiveInt = 500  # for each head and frame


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


class CenterPredictions(NamedTuple):
    """At R sites: every cell of a dense map, or the active ones of a sparse one."""

    batch_size: int
    sites: Tensor  # [R, 3]: frame, x, y
    logits: list[Tensor]  # for each head, [R, its classes]
    codes: list[Tensor]  # for each head, [R, 8 or 10]


class CenterTargets(NamedTuple):
    heat: Tensor  # [R, all classes]
    rows: Tensor  # [B, M] int64: each object's site, or R if its frame has none


class CenterHeads(DenseHead):
    """For each group of classes, a heatmap and a box at every site. A subclass has the layers and the targets."""

    class Settings(config.Settings):
        class_agnostic: Literal[False] = False
        class_names_each_head: tuple[tuple[str, ...], ...] | None = None  # by default one head for all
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
    heads_list: nn.ModuleList

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout)
        settings.target_assigner_config.check_stride(layout)
        self.settings, self.classes_by_head = settings, _classes_by_head(settings, layout.class_names)
        size = sum(settings.separate_head_cfg.channels.values())
        self.register_buffer("code_weights", code_weights(settings.loss_config.loss_weights.code_weights, size), False)

    def build_heads(self, stack: Callable[[int, int], nn.Module]) -> None:
        """`stack(channels, layers)` makes one branch."""
        self.heads_list = nn.ModuleList()
        for classes in self.classes_by_head:
            head = kaiming_(self.settings.separate_head_cfg.build(stack))
            head["hm"] = with_prior(stack(len(classes), self.settings.num_hm_conv))
            self.heads_list.append(head)

    def predict(self, rows_of: Callable[[nn.Module], Tensor], sites: Tensor, batch_size: int) -> CenterPredictions:
        """`rows_of(branch)` runs a branch, and gives `[R, channels]`."""
        order, dtype = self.settings.separate_head_cfg.channels, self.code_weights.dtype  # out of half precision
        heads = [{name: rows_of(branch).to(dtype) for name, branch in own.named_children()} for own in self.heads_list]
        codes = [torch.cat([head[name] for name in order], dim=1) for head in heads]
        return CenterPredictions(batch_size, sites, [head["hm"] for head in heads], codes)

    def targets(self, centers: Centers, sites: Tensor) -> CenterTargets:
        raise NotImplementedError

    def centers(self, gt_boxes: Tensor) -> tuple[Centers, list[Tensor]]:
        """All objects, and for each head a mask `[B, M]` of those that it learns."""
        assigner, columns = self.settings.target_assigner_config, self.settings.separate_head_cfg.box_columns
        centers, masks = find_centers(label_boxes(gt_boxes, columns), assigner, self.layout), []
        for classes in self.classes_by_head:
            own = centers.used & torch.stack([centers.classes == number for number in classes]).any(0)
            masks.append(own & (own.cumsum(1) <= assigner.num_max_objs))
        return centers._replace(used=torch.stack(masks).any(0)), masks

    def normalisers(self, gt_boxes: Tensor) -> dict[str, Tensor]:
        (centers, masks), counts = self.centers(gt_boxes), {}
        peaks = centers.peaks()
        for number, own in enumerate(masks):
            counts[f"hm_loss_head_{number}"], counts[f"loc_loss_head_{number}"] = (own & peaks).sum(), own.sum()
        return {name: count.clamp(min=1) / len(gt_boxes) for name, count in counts.items()}

    def losses(self, predictions: CenterPredictions, batch: Batch) -> dict[str, Tensor]:
        gt_boxes, weights, sums = batch["gt_boxes"], self.settings.loss_config.loss_weights, {}
        centers, masks = self.centers(gt_boxes)
        heat, rows = self.targets(centers, predictions.sites)

        def at_objects(values: Tensor) -> Tensor:
            return nn.functional.pad(values, (0, 0, 0, 1)).index_select(0, rows.flatten()).unflatten(0, rows.shape)

        wanted, has_site = centers.codes(at_objects(predictions.sites[:, 1:])), rows < len(heat)
        for number, (classes, own) in enumerate(zip(self.classes_by_head, masks, strict=True)):
            focal = heatmap_focal_loss(predictions.logits[number], torch.stack([heat[:, c] for c in classes], dim=1))
            error = code_error(at_objects(predictions.codes[number]), wanted).abs() * self.code_weights
            sums[f"hm_loss_head_{number}"] = weights.cls_weight * focal.sum()
            sums[f"loc_loss_head_{number}"] = weights.loc_weight * error.sum(2).where(own & has_site, 0).sum()
        per_frame: Mapping[str, Tensor | float] = batch.get("loss_normalisers") or self.normalisers(gt_boxes)
        return {name: total / (per_frame[name] * len(gt_boxes)) for name, total in sums.items()}

    def decode(self, predictions: CenterPredictions) -> list[Detections]:
        frames: list[Detections] = []
        for frame in range(predictions.batch_size):
            rows = (predictions.sites[:, 0] == frame).nonzero()[:, 0]
            heads = [self._decode_head(predictions, number, rows) for number in range(len(self.heads_list))]
            boxes, scores, labels = (torch.cat(parts) for parts in zip(*heads, strict=True))
            frames.append({"pred_boxes": boxes, "pred_scores": scores, "pred_labels": labels})
        return frames

    def _decode_head(self, predictions: CenterPredictions, number: int, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes, scores and labels. As in OpenPCDet, NMS alone removes a peak's neighbours."""
        selection, classes = self.settings.post_processing, self.classes_by_head[number]
        logits = refuse_nan(predictions.logits[number][rows]).flatten()
        logits, places = logits.topk(min(selection.max_obj_per_sample, len(logits)))
        rows, labels = rows[places // len(classes)], places.new_tensor(classes)[places % len(classes)] + 1
        boxes = decode_centers(predictions.codes[number][rows], predictions.sites[rows, 1:], self.layout)
        wanted = (logits.sigmoid() > selection.score_thresh) & centred_within(boxes, selection.post_center_limit_range)
        kept = suppress(boxes, logits, wanted, selection.nms_config)
        return boxes[kept], logits[kept].sigmoid(), labels[kept]


@register("DENSE_HEAD")
class CenterHead(CenterHeads):
    """CenterPoint's (Yin, Zhou and Krähenbühl, 2021), on a dense map."""

    class Settings(CenterHeads.Settings):
        shared_conv_channel: PositiveInt = 64

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        width, bias = settings.shared_conv_channel, settings.use_bias_before_norm

        def hidden(c_in: int) -> nn.Sequential:
            return nn.Sequential(*dense_block(nn.Conv2d(c_in, width, 3, padding=1, bias=bias), HEAD_NORM))

        def stack(channels: int, layers: int) -> nn.Sequential:
            return nn.Sequential(*(hidden(width) for _ in range(layers - 1)), nn.Conv2d(width, channels, 3, padding=1))

        self.shared_conv = hidden(layout.channels)
        self.build_heads(stack)

    def forward(self, batch: Batch) -> CenterPredictions:
        x = self.shared_conv(batch["spatial_features_2d"])
        frames, _, height, width = x.shape
        row = torch.arange(frames * height * width, device=x.device)
        sites = torch.stack([row // (height * width), row % width, row // width % height], dim=1)
        return self.predict(lambda branch: _as_rows(branch(x)), sites, frames)

    def candidates(self, predictions: CenterPredictions) -> Candidates:
        boxes, logits, shape = [], [], (predictions.batch_size, -1)
        for classes, own, codes in zip(self.classes_by_head, predictions.logits, predictions.codes, strict=True):
            absent = torch.full_like(own[:, 0], -torch.inf)
            columns = [
                own[:, classes.index(c)] if c in classes else absent for c in range(len(self.layout.class_names))
            ]
            logits.append(torch.stack(columns, dim=1).unflatten(0, shape))
            boxes.append(decode_centers(codes, predictions.sites[:, 1:], self.layout).unflatten(0, shape))
        return Candidates(torch.cat(boxes, dim=1), torch.cat(logits, dim=1))

    def targets(self, centers: Centers, sites: Tensor) -> CenterTargets:
        (width, height), (x, y) = self.layout.map_size, centers.cells.unbind(-1)
        frames = torch.arange(len(x), device=x.device)[:, None]
        heat = centers.heatmap(len(self.layout.class_names), height, width)
        return CenterTargets(_as_rows(heat), (frames * height + y) * width + x)


def _as_rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


def _classes_by_head(settings: CenterHeads.Settings, names: tuple[str, ...]) -> list[list[int]]:
    """Counted from 0. As in OpenPCDet, a head may list classes that are not in use."""
    heads = [
        [names.index(name) for name in head if name in names] for head in settings.class_names_each_head or [names]
    ]
    if not all(heads) or sorted(number for head in heads for number in head) != list(range(len(names))):
        problem = f"MODEL.DENSE_HEAD.CLASS_NAMES_EACH_HEAD does not divide CLASS_NAMES {list(names)} among the heads"
        raise ConfigError(problem, fix="list each class once, and at least one in each head")
    return heads
