"""What the dense and the sparse centre head share: their settings, their losses and their decoding.

Both see a map as a list of R sites, which are all cells of a dense map or the active ones of a sparse map.
"""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, cast

import torch
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import DenseHead
from pcdet.models.dense_heads.branch_set import BranchedHeadSettings, BranchSet, MakeLayers, Outputs, joined
from pcdet.models.layout import Layout
from pcdet.models.postprocess.selection import Detections, refuse_nan, suppress
from pcdet.models.postprocess.settings import Fraction, NmsSettings
from pcdet.models.targets.centers import Bounds, Centers, HeatmapSettings, centred_within, decode_centers, find_centers
from pcdet.models.targets.losses import code_error, code_weights, heatmap_focal_loss, label_boxes


class CenterAssignerSettings(HeatmapSettings):
    """How labels become the targets of a centre head."""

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


class CenterPredictions(NamedTuple):
    """A centre head's outputs at R sites.

    Attributes:
        batch_size: The number of frames.
        sites: `[R, 3]` int64: frame, x and y, in cells.
        outputs: For each group of classes, each branch's `[R, channels]` by its name.
    """

    batch_size: int
    sites: Tensor
    outputs: list[dict[str, Tensor]]


class CenterTargets(NamedTuple):
    """What a centre head should predict at its R sites.

    Attributes:
        heatmap: `[R, all classes]`.
        rows: `[B, M]` int64: the site that predicts each object's box, or R if the object's frame has no site.
    """

    heatmap: Tensor
    rows: Tensor


class CenterHeadBase(DenseHead):
    """Detects objects as points: for each group of classes, a heatmap of centres and a box at every site.

    Each group has branches of its own, so that classes of like size share their regression and a rare class is not
    drowned by a common one. A subclass has the layers, and says which site learns an object.

    Attributes:
        branches: The kinds of branch that every group has.
        classes_by_head: Each group's classes, counted from 0.
        heads_list: Each group's layers, by branch.
    """

    class Settings(BranchedHeadSettings):
        """The keys of both centre heads."""

        class_agnostic: Literal[False] = False
        """One score for all classes is not implemented."""
        class_names_each_head: tuple[tuple[str, ...], ...] | None = None
        """The groups of classes, each of which gets branches of its own. By default all classes are one group."""
        bn_eps: Literal[None] = None
        """Another epsilon for the head's BatchNorm layers is not implemented."""
        bn_mom: Literal[None] = None
        """Another momentum for the head's BatchNorm layers is not implemented."""
        target_assigner_config: CenterAssignerSettings = CenterAssignerSettings()
        """How labels become targets."""
        loss_config: CenterLossSettings = CenterLossSettings()
        """The losses' weights."""
        post_processing: CenterPostProcessingSettings
        """How the head selects its detections."""

    selects_detections = True
    code_weights: Tensor
    heads_list: nn.ModuleList

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout)
        settings.target_assigner_config.check_stride(layout)
        self.settings = settings
        self.classes_by_head = _classes_by_head(settings, layout.class_names)
        self.branches = BranchSet(settings, layout)
        weights = code_weights(settings.loss_config.loss_weights.code_weights, self.branches.code_size)
        self.register_buffer("code_weights", weights, persistent=False)

    def build_heads(self, make_layers: MakeLayers) -> None:
        """Build every group's branches. `make_layers(channels, layers)` builds one."""
        self.heads_list = nn.ModuleList()
        for classes in self.classes_by_head:
            self.heads_list.append(self.branches.build_layers(make_layers, len(classes), kaiming=True))

    def predict(self, run: Callable[[nn.Module], Tensor], sites: Tensor, batch_size: int) -> CenterPredictions:
        """Run every group's branches. `run(layers)` runs one, and gives `[R, channels]`."""
        full_precision = self.code_weights.dtype
        outputs = []
        for group in self.heads_list:
            outputs.append({name: run(layers).to(full_precision) for name, layers in group.named_children()})
        return CenterPredictions(batch_size, sites, outputs)

    def targets(self, centers: Centers, sites: Tensor) -> CenterTargets:
        """Draw the heatmap at `sites: [R, 3]`, and choose the site that predicts each object's box."""
        raise NotImplementedError

    def centers(self, gt_boxes: Tensor) -> tuple[Centers, list[Tensor]]:
        """All objects, and for each group a mask `[B, M]` of those that it learns."""
        assigner = self.settings.target_assigner_config
        gt_boxes = label_boxes(gt_boxes, self.settings.separate_head_cfg.box_columns)
        centers = find_centers(gt_boxes, assigner, self.layout)
        masks = []
        for classes in self.classes_by_head:
            in_group = centers.used & torch.stack([centers.classes == index for index in classes]).any(0)
            masks.append(in_group & (in_group.cumsum(1) <= assigner.num_max_objs))
        return centers._replace(used=torch.stack(masks).any(0)), masks

    def normalisers(self, gt_boxes: Tensor) -> dict[str, Tensor]:
        """For each group, the heatmap's peaks and the objects in an average frame."""
        centers, masks = self.centers(gt_boxes)
        peaks = centers.peaks()
        counts = {}
        for group, in_group in enumerate(masks):
            counts[f"hm_loss_head_{group}"] = (in_group & peaks).sum()
            counts[f"loc_loss_head_{group}"] = in_group.sum()
        return {name: count.clamp(min=1) / len(gt_boxes) for name, count in counts.items()}

    def losses(self, predictions: CenterPredictions, batch: Batch) -> dict[str, Tensor]:
        """For each group, the heatmap's loss for each peak, and the box's and the extra branches' for each object."""
        gt_boxes = batch["gt_boxes"]
        frames = len(gt_boxes)
        per_frame: Mapping[str, Tensor | float] = batch.get("loss_normalisers") or self.normalisers(gt_boxes)

        centers, masks = self.centers(gt_boxes)
        heatmap, rows = self.targets(centers, predictions.sites)
        origins = _at_objects(predictions.sites[:, 1:], rows)
        target_codes = centers.codes(origins)
        has_site = rows < len(predictions.sites)

        terms: dict[str, Tensor] = {}
        for group, outputs in enumerate(predictions.outputs):
            valid = masks[group] & has_site
            codes = _at_objects(self.branches.codes(outputs), rows)
            extra_outputs = {name: _at_objects(outputs[name], rows) for name in self.branches.extra}
            sums = {
                "hm_loss": self._heatmap_loss(self.branches.logits(outputs), heatmap, group),
                "loc_loss": self._box_loss(codes, target_codes, valid),
            }
            sums = joined(sums, self.branches.extra_losses(extra_outputs, codes, origins, centers, valid))

            peaks = per_frame[f"hm_loss_head_{group}"] * frames
            objects = per_frame[f"loc_loss_head_{group}"] * frames
            terms[f"hm_loss_head_{group}"] = sums.pop("hm_loss") / peaks
            for name, total in sums.items():
                terms[f"{name}_head_{group}"] = total / objects
        return terms

    def _heatmap_loss(self, logits: Tensor, heatmap: Tensor, group: int) -> Tensor:
        """The weighted focal loss of a group's `logits`, summed over its classes and all sites."""
        group_heatmap = torch.stack([heatmap[:, index] for index in self.classes_by_head[group]], dim=1)
        return self.settings.loss_config.loss_weights.cls_weight * heatmap_focal_loss(logits, group_heatmap).sum()

    def _box_loss(self, codes: Tensor, target_codes: Tensor, valid: Tensor) -> Tensor:
        """The weighted L1 loss of `codes: [B, M, code size]`, summed over the `valid` objects."""
        errors = code_error(codes, target_codes).abs() * self.code_weights
        return self.settings.loss_config.loss_weights.loc_weight * errors.sum(2).where(valid, 0).sum()

    def decode(self, predictions: CenterPredictions) -> list[Detections]:
        """Each frame's detections, one group of classes after another."""
        detections = []
        for frame in range(predictions.batch_size):
            rows = (predictions.sites[:, 0] == frame).nonzero()[:, 0]
            by_group = [self._decode_group(predictions, group, rows) for group in range(len(self.heads_list))]
            detections.append(_concatenate(by_group))
        return detections

    def _decode_group(self, predictions: CenterPredictions, group: int, frame_rows: Tensor) -> Detections:
        """One group's detections in one frame. As in OpenPCDet, NMS alone removes a peak's neighbours."""
        settings = self.settings.post_processing
        classes = self.classes_by_head[group]

        logits = refuse_nan(self.branches.logits(predictions.outputs[group])[frame_rows]).flatten()
        logits, places = logits.topk(min(settings.max_obj_per_sample, len(logits)))
        rows = frame_rows[places // len(classes)]
        labels = places.new_tensor(classes)[places % len(classes)] + 1

        outputs = {name: output[rows] for name, output in predictions.outputs[group].items()}
        boxes = decode_centers(self.branches.codes(outputs), predictions.sites[rows, 1:], self.layout)
        wanted = (logits.sigmoid() > settings.score_thresh) & centred_within(boxes, settings.post_center_limit_range)
        if self.branches.extra:
            logits = refuse_nan(self.rescored_logits(outputs, logits, labels))

        kept = suppress(boxes, logits, wanted, settings.nms_config)
        kept_outputs = {name: outputs[name][kept] for name in self.branches.extra}
        return self.branches.detections(kept_outputs, boxes[kept], logits[kept].sigmoid(), labels[kept])

    def rescored_logits(self, outputs: Outputs, logits: Tensor, labels: Tensor) -> Tensor:
        """The `logits: [N]` after the extra branches' corrections. Scores of 0 and 1 get finite ones."""
        scores = self.branches.rescore(outputs, logits.sigmoid(), labels)
        limits = torch.finfo(scores.dtype)
        return scores.clamp(limits.tiny, 1 - limits.eps).logit()


def _at_objects(values: Tensor, rows: Tensor) -> Tensor:
    """`values: [R, C]` at each object's site: `[B, M, C]`. An object without a site reads zeros."""
    padded = functional.pad(values, (0, 0, 0, 1))
    return padded.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _concatenate(parts: list[Detections]) -> Detections:
    """Join detections key by key, with whatever fields the branches added."""
    tables = cast(list[dict[str, Tensor]], parts)
    return cast(Detections, {key: torch.cat([table[key] for table in tables]) for key in tables[0]})


def _classes_by_head(settings: CenterHeadBase.Settings, class_names: tuple[str, ...]) -> list[list[int]]:
    """Each group's classes, counted from 0. As in OpenPCDet, a group may list classes that are not in use."""
    groups = []
    for listed in settings.class_names_each_head or [class_names]:
        groups.append([class_names.index(name) for name in listed if name in class_names])
    grouped_classes = sorted(index for group in groups for index in group)
    if not all(groups) or grouped_classes != list(range(len(class_names))):
        raise ConfigError(
            f"MODEL.DENSE_HEAD.CLASS_NAMES_EACH_HEAD does not divide CLASS_NAMES {list(class_names)} among the heads",
            fix="list each class once, and at least one in each head",
        )
    return groups
