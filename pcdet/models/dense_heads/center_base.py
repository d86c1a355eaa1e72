"""What the dense and the sparse centre heads share: their losses and their decoding.

All see a map as a list of R sites, which are all cells of a dense map or the active ones of a sparse map.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import DenseHead
from pcdet.models.dense_heads.branch import MatchedObjects
from pcdet.models.dense_heads.branch_set import BranchSet, MakeLayers, Outputs, joined
from pcdet.models.dense_heads.center_nms import CenterNms
from pcdet.models.dense_heads.center_settings import CenterHeadSettings
from pcdet.models.layout import Layout
from pcdet.models.postprocess.selection import Candidates, Detections, Selected, take
from pcdet.models.targets.centers import Centers, centred_within, decode_centers, find_centers
from pcdet.models.targets.losses import code_error, code_weights, distance_iou_loss, heatmap_focal_loss, label_boxes
from pcdet.ops.transfers import constant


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


class _Selection(NamedTuple):
    """What a centre head's threshold and NMS leave of B frames, in K places each.

    Attributes:
        boxes: `[B, K, 7 or 9]`.
        logits: `[B, K]`, after the extra branches' corrections.
        labels: `[B, K]`, counted from 1.
        outputs: The extra branches' predictions, each `[B, K, channels]`.
        is_kept: `[B, K]` bool: the places that hold a box.
        has_nan: A bool scalar: whether any score was NaN.
    """

    boxes: Tensor
    logits: Tensor
    labels: Tensor
    outputs: Outputs
    is_kept: Tensor
    has_nan: Tensor


class CenterHeadBase(DenseHead):
    """Detects objects as points: for each group of classes, a heatmap of centres and a box at every site.

    Each group has branches of its own, so that classes of like size share their regression and a rare class is not
    drowned by a common one. A subclass has the layers, and says which site learns an object.

    Attributes:
        branches: The kinds of branch that every group has.
        classes_by_head: Each group's classes, counted from 0.
        heads_list: Each group's layers, by branch.
        counts_peaks_on_the_map: Whether the heatmap's loss is divided by the ones in its target. Otherwise, and in a
            split batch, each cell that holds an object counts as one peak.
    """

    class Settings(CenterHeadSettings):
        """The keys of all centre heads."""

    selects_detections = True
    selects_rois = True
    counts_peaks_on_the_map: ClassVar[bool] = False
    code_weights: Tensor
    heads_list: nn.ModuleList
    _channel_classes: Tensor  # [all classes]: the class of each channel, with the groups' heatmaps side by side
    _channel_groups: Tensor  # [all classes]: its group

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout)
        settings.target_assigner_config.check_stride(layout)
        if settings.input_features not in (None, layout.channels):
            problem = f"MODEL.DENSE_HEAD.INPUT_FEATURES must be the backbone's {layout.channels}"
            raise ConfigError(problem, fix="remove the key")
        self.settings = settings
        self.classes_by_head = _classes_by_head(settings, layout.class_names)
        self.branches = BranchSet(settings, layout)
        weights = code_weights(settings.loss_config.loss_weights.code_weights, self.branches.code_size)
        self.register_buffer("code_weights", weights, persistent=False)

        classes = torch.tensor([index for group in self.classes_by_head for index in group])
        groups = torch.tensor([number for number, group in enumerate(self.classes_by_head) for _ in group])
        self.register_buffer("_channel_classes", classes, persistent=False)
        self.register_buffer("_channel_groups", groups, persistent=False)
        # No buffer, because the normalisers of a split batch are counted on the host.
        self._class_groups = groups[classes.argsort()].tolist()
        nms = settings.post_processing.nms_config
        self._nms = CenterNms(nms, layout.class_names, self._class_groups, settings.has_nms_by_class)

    def build_heads(self, make_layers: MakeLayers) -> None:
        """Build every group's branches. `make_layers(channels, layers)` builds one."""
        self.heads_list = nn.ModuleList()
        for classes in self.classes_by_head:
            self.heads_list.append(self.branches.build_layers(make_layers, len(classes), kaiming=True))

    def run_branches(self, run: Callable[[nn.Module], Tensor]) -> list[dict[str, Tensor]]:
        """Run every group's branches. `run(layers)` runs one, and gives `[R, channels]`."""
        full_precision = self.code_weights.dtype
        outputs = []
        for group in self.heads_list:
            outputs.append({name: run(layers).to(full_precision) for name, layers in group.named_children()})
        return outputs

    def targets(self, centers: Centers, sites: Tensor) -> CenterTargets:
        """Draw the heatmap at `sites: [R, 3]`, and choose the site that predicts each object's box."""
        raise NotImplementedError

    def centers(self, gt_boxes: Tensor) -> tuple[Centers, Tensor]:
        """All objects, and a mask `[B, M, groups]` of those that each group learns."""
        assigner = self.settings.target_assigner_config
        gt_boxes = label_boxes(gt_boxes, self.settings.separate_head_cfg.box_columns)
        centers = find_centers(gt_boxes, assigner, self.layout)
        classes = len(self.layout.class_names)
        is_known = centers.used & (centers.classes < classes)
        class_groups = constant(self._class_groups, like=centers.classes)
        in_group = self._one_hot(class_groups[centers.classes.clamp(0, classes - 1)]) & is_known[..., None]
        learns = in_group & (in_group.cumsum(1) <= assigner.num_max_objs)
        return centers._replace(used=learns.any(2)), learns

    def _one_hot(self, groups: Tensor) -> Tensor:
        """`[..., groups]` bool, from the numbers of `groups: [...]`."""
        return groups[..., None] == torch.arange(len(self.classes_by_head), device=groups.device)

    def normalisers(self, gt_boxes: Tensor) -> dict[str, Tensor]:
        """For each group, the heatmap's peaks and the objects in an average frame."""
        per_frame = _count_targets(*self.centers(gt_boxes))
        return dict(zip(self._normaliser_names(), per_frame.flatten(), strict=True))

    def _normaliser_names(self) -> list[str]:
        return [f"{loss}_head_{group}" for loss in ("hm_loss", "loc_loss") for group in range(len(self.heads_list))]

    def losses(self, predictions: CenterPredictions, batch: Batch) -> dict[str, Tensor]:
        """For each group, the heatmap's loss for each peak, and the box's and the extra branches' for each object.

        All groups go through each formula together, since a GPU would spend more on the launches than on the work.
        """
        gt_boxes = batch["gt_boxes"]
        centers, learns = self.centers(gt_boxes)
        given = batch.get("loss_normalisers")
        if given:
            per_frame = constant([given[name] for name in self._normaliser_names()], self.code_weights).view(2, -1)
        else:
            per_frame = _count_targets(centers, learns)
        peaks, objects = per_frame * len(gt_boxes)

        heatmap, rows = self.targets(centers, predictions.sites)
        if self.counts_peaks_on_the_map and not given:
            peaks = self._sums_by_group((heatmap[:, self._channel_classes] == 1).sum(0)).clamp(min=1)
        origins = _at_objects(predictions.sites[:, 1:], rows)
        valid = learns & (rows < len(predictions.sites))[..., None]
        codes = _at_objects(self._codes(predictions), rows).unflatten(2, (len(self.heads_list), -1))
        heatmap_losses = (self._heatmap_losses(predictions, heatmap) / peaks).unbind()
        box_losses = (self._box_losses(codes, centers.codes(origins), valid) / objects).unbind()

        terms: dict[str, Tensor] = {}
        for group, outputs in enumerate(predictions.outputs):
            group_terms = {"hm_loss": heatmap_losses[group], "loc_loss": box_losses[group]}
            if self.branches.extra or self.settings.has_iou_reg_loss:
                matched = self.branches.matched(codes[:, :, group], origins, centers, valid[..., group])
                sums = self._further_losses(
                    {name: _at_objects(outputs[name], rows) for name in self.branches.extra}, matched
                )
                group_terms = joined(group_terms, {name: total / objects[group] for name, total in sums.items()})
            terms |= {f"{name}_head_{group}": term for name, term in group_terms.items()}
        return terms

    def _further_losses(self, extra_outputs: Outputs, matched: MatchedObjects) -> dict[str, Tensor]:
        """The losses on one group's decoded boxes, each summed over its objects."""
        sums = self.branches.extra_losses(extra_outputs, matched)
        if not self.settings.has_iou_reg_loss:
            return sums
        weights = self.settings.loss_config.loss_weights
        weight = weights.loc_weight if weights.iou_weight is None else weights.iou_weight
        total = distance_iou_loss(matched.boxes, matched.gt_boxes).where(matched.valid, 0).sum()
        return joined(sums, {"iou_reg_loss": weight * total})

    def _codes(self, predictions: CenterPredictions) -> Tensor:
        """`[R, groups * code size]`: the groups' box codes, side by side."""
        box_branches = self.settings.separate_head_cfg.box_branches
        return torch.cat([outputs[name] for outputs in predictions.outputs for name in box_branches], dim=1)

    def _logits(self, predictions: CenterPredictions) -> Tensor:
        """`[R, all classes]`: the groups' heatmaps, side by side."""
        return torch.cat([self.branches.logits(outputs) for outputs in predictions.outputs], dim=1)

    def _heatmap_losses(self, predictions: CenterPredictions, heatmap: Tensor) -> Tensor:
        """`[groups]`: the weighted focal loss, summed over each group's classes and all sites."""
        by_channel = heatmap_focal_loss(self._logits(predictions), heatmap[:, self._channel_classes]).sum(0)
        return self.settings.loss_config.loss_weights.cls_weight * self._sums_by_group(by_channel)

    def _sums_by_group(self, by_channel: Tensor) -> Tensor:
        """`[all classes]` -> `[groups]`."""
        return by_channel[:, None].where(self._one_hot(self._channel_groups), 0).sum(0)

    def _box_losses(self, codes: Tensor, target_codes: Tensor, valid: Tensor) -> Tensor:
        """`[groups]`: the weighted L1 loss of `codes: [B, M, groups, code size]`, summed over the `valid` objects."""
        errors = code_error(codes, target_codes[:, :, None]).abs() * self.code_weights
        return self.settings.loss_config.loss_weights.loc_weight * errors.sum(3).where(valid, 0).sum((0, 1))

    def decode(self, predictions: CenterPredictions) -> list[Detections]:
        """Each frame's detections, one group or class after another."""
        boxes, logits, labels, outputs, is_kept, has_nan = self._select(predictions)
        return self.branches.detections(outputs, boxes, logits.sigmoid(), labels, is_kept, has_nan)

    def proposals(self, predictions: CenterPredictions) -> Selected:
        """The boxes that `decode` would report, without its host read."""
        boxes, logits, labels, _, is_kept, has_nan = self._select(predictions)
        classes = torch.arange(1, len(self.layout.class_names) + 1, device=labels.device)
        is_its_class = (labels[..., None] == classes) & is_kept[..., None]
        return Selected(boxes, logits[..., None].where(is_its_class, -torch.inf).masked_fill(has_nan, torch.nan))

    def _select(self, predictions: CenterPredictions) -> _Selection:
        """Apply the threshold and the NMS. As in OpenPCDet, NMS alone removes a peak's neighbours."""
        settings = self.settings.post_processing
        groups = len(self.heads_list)
        logits, rows, labels = self._best_scores(predictions)  # [B, groups, K]
        has_nan = self._logits(predictions).isnan().any()

        def at_rows(side_by_side: Tensor) -> Tensor:
            """`[R, groups * C]` -> `[B, groups, K, C]`: each group's values at its own rows."""
            return side_by_side.unflatten(1, (groups, -1))[rows, torch.arange(groups, device=rows.device)[:, None]]

        boxes = decode_centers(at_rows(self._codes(predictions)), predictions.sites[rows, 1:], self.layout)
        wanted = (logits.sigmoid() > settings.score_thresh) & centred_within(boxes, settings.post_center_limit_range)
        outputs = {}
        for name in self.branches.extra:
            outputs[name] = at_rows(torch.cat([group[name] for group in predictions.outputs], dim=1))
        if outputs:
            as_rows = {name: output.flatten(0, 2) for name, output in outputs.items()}
            logits = self.rescored_logits(as_rows, logits.flatten(), labels.flatten()).view_as(labels)
            has_nan |= (logits.isnan() & wanted).any()

        kept = self._nms(boxes, logits, labels, wanted)

        def chosen(values: Tensor) -> Tensor:
            """`[B, groups, K, ...]` -> `[B, places, ...]`."""
            return take(values.flatten(1, 2), kept.rows)

        outputs = {name: chosen(output) for name, output in outputs.items()}
        return _Selection(chosen(boxes), chosen(logits), chosen(labels), outputs, kept.is_chosen, has_nan)

    def _best_scores(self, predictions: CenterPredictions) -> tuple[Tensor, Tensor, Tensor]:
        """The highest logits of each frame and group, with their sites and their classes counted from 1.

        All are `[B, groups, K]`. A group that has fewer than K is filled up with logits of minus infinity.
        """
        by_group = [self.logits_by_frame(self.branches.logits(outputs), predictions) for outputs in predictions.outputs]
        count = self.settings.post_processing.max_obj_per_sample
        if not torch.compiler.is_exporting():
            count = min(count, max(logits[0].numel() for logits, _ in by_group))

        best_logits = []
        rows = []
        channels = []
        first_channel = 0
        for logits, first_rows in by_group:
            classes = logits.shape[2]
            best, places = _top(logits.flatten(1), count)
            best_logits.append(best)
            rows.append(first_rows + places // classes)
            channels.append(first_channel + places % classes)
            first_channel += classes
        labels = self._channel_classes[torch.stack(channels, dim=1)] + 1
        return torch.stack(best_logits, dim=1), torch.stack(rows, dim=1), labels

    def logits_by_frame(self, logits: Tensor, predictions: CenterPredictions) -> tuple[Tensor, Tensor | int]:
        """Lay out `logits: [R, C]` as `[B, N, C]`, for N sites in a row. Also gives each frame's first, `[B, 1]`.

        Here every frame gets all sites, with minus infinity at those of other frames.
        """
        frames = torch.arange(predictions.batch_size, device=logits.device)
        is_in_frame = predictions.sites[:, 0] == frames[:, None]
        return logits.where(is_in_frame[..., None], -torch.inf), 0

    def boxes_by_frame(self, boxes: Tensor, predictions: CenterPredictions) -> Tensor:
        """The boxes of all sites, `[R, 7 or 9]`, as `logits_by_frame` lays the sites out."""
        return boxes.expand(predictions.batch_size, -1, -1)

    def candidates(self, predictions: CenterPredictions) -> Candidates:
        """A box for every site and group of classes."""
        boxes = []
        logits = []
        for classes, outputs in zip(self.classes_by_head, predictions.outputs, strict=True):
            group_boxes = decode_centers(self.branches.codes(outputs), predictions.sites[:, 1:], self.layout)
            boxes.append(self.boxes_by_frame(group_boxes, predictions))
            logits.append(self.logits_by_frame(self._logits_of_all_classes(outputs, classes), predictions)[0])
        return Candidates(torch.cat(boxes, dim=1), torch.cat(logits, dim=1))

    def _logits_of_all_classes(self, outputs: Outputs, classes: list[int]) -> Tensor:
        """`[R, all classes]`, from the outputs of the group with these `classes`. The others get minus infinity."""
        group_logits = self.branches.logits(outputs)
        ruled_out = torch.full_like(group_logits[:, 0], -torch.inf)
        columns = [ruled_out] * len(self.layout.class_names)
        for channel, index in enumerate(classes):
            logits = group_logits[:, channel]
            if self.branches.extra:
                labels = torch.full_like(logits, index + 1, dtype=torch.int64)
                logits = self.rescored_logits(outputs, logits, labels)
            columns[index] = logits
        return torch.stack(columns, dim=1)

    def rescored_logits(self, outputs: Outputs, logits: Tensor, labels: Tensor) -> Tensor:
        """The `logits: [N]` after the extra branches' corrections. Scores of 0 and 1 get finite ones."""
        scores = self.branches.rescore(outputs, logits.sigmoid(), labels)
        limits = torch.finfo(scores.dtype)
        return scores.clamp(limits.tiny, 1 - limits.eps).logit()


def _top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest in each row of `logits: [B, N]` and their places, filled up with -inf at place 0."""
    length = logits.shape[1]
    if not torch.compiler.is_exporting() and length >= count:
        return logits.topk(count)
    best, places = functional.pad(logits, (0, count), value=-torch.inf).topk(count)
    return best, places.where(places < length, 0)


def _at_objects(values: Tensor, rows: Tensor) -> Tensor:
    """`values: [R, C]` at each object's site: `[B, M, C]`. An object without a site reads zeros."""
    padded = functional.pad(values, (0, 0, 0, 1))
    return padded.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _count_targets(centers: Centers, learns: Tensor) -> Tensor:
    """`[2, groups]`: the heatmap's peaks and the objects in an average frame, from `learns: [B, M, groups]`."""
    counts = torch.stack([learns & centers.peaks()[..., None], learns]).sum((1, 2))
    return counts.clamp(min=1) / len(learns)


def _classes_by_head(settings: CenterHeadSettings, class_names: tuple[str, ...]) -> list[list[int]]:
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
