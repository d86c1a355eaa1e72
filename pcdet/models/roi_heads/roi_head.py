"""What all second stages share."""

import math
from typing import ClassVar, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.models.component import Component, Layout
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.postprocess.selection import Candidates, Fraction
from pcdet.models.roi_heads.local_frame import as_anchors, into_frame, lattice, out_of_frame
from pcdet.models.roi_heads.proposals import ProposalNms, Rois, RoITargets, Sampling, match, propose, sample
from pcdet.models.targets.box_coder import decode_boxes, encode_boxes
from pcdet.models.targets.losses import code_weights, label_boxes, smooth_l1_loss

Widths = tuple[PositiveInt, ...]


class NmsPerMode(config.Settings):
    train: ProposalNms
    test: ProposalNms


class LossWeights(config.LowerCaseSettings):
    inert_keys = ("rcnn_iou3d_weight",)  # of GRID_3D_IOU_LOSS, which OpenPCDet lacks too

    rcnn_cls_weight: NonNegativeFloat = 1.0
    rcnn_iou_weight: NonNegativeFloat = 1.0  # the same, for a head that only scores
    rcnn_reg_weight: NonNegativeFloat = 1.0
    rcnn_corner_weight: NonNegativeFloat = 1.0
    rcnn_overlap_weight: NonNegativeFloat = 0.0
    code_weights: tuple[float, ...] | None = None


class Loss(config.Settings):
    cls_loss: Literal["BinaryCrossEntropy"] = "BinaryCrossEntropy"
    iou_loss: Literal["BinaryCrossEntropy"] = "BinaryCrossEntropy"
    reg_loss: Literal["smooth-l1"] = "smooth-l1"
    corner_loss_regularization: bool = True
    grid_3d_iou_loss: Literal[False] = False
    loss_weights: LossWeights = LossWeights()


class RoIPrediction(NamedTuple):
    """For the B * R RoIs."""

    logits: Tensor  # [B * R, 1]
    codes: Tensor | None  # [B * R, 7] in the RoI's frame, or None to keep its box


class RoIHead(Component):
    """`forward(batch, rois)` gives answers. The first counts; any others are only trained."""

    class Settings(config.Settings):
        class_agnostic: Literal[True] = True
        shared_fc: Widths = Field(default=(256, 256), min_length=1)
        dp_ratio: Fraction = 0.3
        nms_config: NmsPerMode
        target_config: Sampling = Sampling()
        loss_config: Loss = Loss()

    answer_weights: ClassVar[tuple[float, ...]] = (1.0,)
    code_weights: Tensor

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout)
        self.settings = settings
        self.register_buffer("code_weights", code_weights(settings.loss_config.loss_weights.code_weights, 7), False)

    def propose(self, candidates: Candidates) -> Rois:
        nms = self.settings.nms_config
        return propose(candidates, nms.train if self.training else nms.test, check=not self.training)

    @torch.no_grad()
    def targets(self, rois: Rois, gt_boxes: Tensor) -> RoITargets:
        return sample(match(rois, label_boxes(gt_boxes, 7), self.settings.target_config), self.settings.target_config)

    def losses(self, answers: list[RoIPrediction], matched: RoITargets) -> dict[str, Tensor]:
        """Each is a mean over the RoIs at hand, so in a split batch over those of its part."""
        terms: dict[str, Tensor] = {}
        for weight, answer in zip(self.answer_weights, answers, strict=True):
            for name, term in self._losses(*self._shaped(answer, matched.rois), matched).items():
                terms[name] = terms.get(name, 0) + weight * term
        return terms

    def _losses(self, logits: Tensor, codes: Tensor | None, matched: RoITargets) -> dict[str, Tensor]:
        sampling, loss, rois = self.settings.target_config, self.settings.loss_config, matched.rois.boxes
        quality = (matched.iou - sampling.cls_bg_thresh) / (sampling.cls_fg_thresh - sampling.cls_bg_thresh)
        entropy = nn.functional.binary_cross_entropy_with_logits(logits, quality.clamp(0, 1))
        weights = loss.loss_weights
        if codes is None:
            return {"rcnn_loss_iou": weights.rcnn_iou_weight * entropy}
        regressed, anchors = (matched.iou > sampling.reg_fg_thresh)[..., None], as_anchors(rois)
        # The others take their own RoI as label and answer, so that they stay finite.
        truth, codes, count = matched.truth.where(regressed, rois), codes.where(regressed, 0), regressed.sum()
        local, boxes = into_frame(truth, rois), decode_boxes(codes, anchors)

        def total(values: Tensor) -> Tensor:
            return values.where(regressed, 0).sum()

        error = smooth_l1_loss((codes - encode_boxes(local, anchors)) * self.code_weights)
        terms = {"rcnn_loss_cls": weights.rcnn_cls_weight * entropy}
        terms["rcnn_loss_reg"] = weights.rcnn_reg_weight * total(error) / count.clamp(min=1)
        if loss.corner_loss_regularization:
            corners = total(_corner_loss(out_of_frame(boxes, rois), truth)) / 8
            terms["rcnn_loss_corner"] = weights.rcnn_corner_weight * corners / count.clamp(min=1)
        if weights.rcnn_overlap_weight:
            terms["rcnn_loss_overlap"] = weights.rcnn_overlap_weight * total(_overlap_loss(boxes, local)) / (count + 1)
        return terms

    def decode(self, answers: list[RoIPrediction], rois: Rois) -> Candidates:
        """A box keeps its RoI's class, and takes its score from this stage alone. Padding gives no box."""
        logits, codes = self._shaped(answers[0], rois)
        boxes = rois.boxes if codes is None else out_of_frame(decode_boxes(codes, as_anchors(rois.boxes)), rois.boxes)
        classes = torch.arange(1, len(self.layout.class_names) + 1, device=logits.device)
        return Candidates(boxes, logits[..., None].where(rois.labels[..., None] == classes, -torch.inf))

    def _shaped(self, answer: RoIPrediction, rois: Rois) -> tuple[Tensor, Tensor | None]:
        """By frame, and out of half precision."""
        shape, dtype = rois.labels.shape, self.code_weights.dtype
        codes = None if answer.codes is None else answer.codes.reshape(*shape, 7).to(dtype)
        return answer.logits.reshape(shape).to(dtype), codes


def _corner_loss(boxes: Tensor, truth: Tensor) -> Tensor:
    """`[..., 8]`: each corner is measured to the label's or to that of its half turn, whichever is nearer."""
    ends, turned = torch.arange(2, device=boxes.device) - 0.5, torch.cat([truth[..., :6], truth[..., 6:] + math.pi], -1)
    near, far = ((lattice(boxes, ends) - lattice(own, ends)).norm(dim=-1) for own in (truth, turned))
    return smooth_l1_loss(near.minimum(far), beta=1.0)


def _overlap_loss(boxes: Tensor, truth: Tensor) -> Tensor:
    """VirConv's, `[..., 1]`: the product of the overlaps along each axis, and terms for heading and centre."""
    (low, high), (true_low, true_high) = (
        (own[..., :3] - own[..., 3:6] / 2, own[..., :3] + own[..., 3:6] / 2) for own in (boxes, truth)
    )
    shared, span = high.minimum(true_high) - low.maximum(true_low), high.maximum(true_high) - low.minimum(true_low)
    x, y, z = (shared.clamp(min=0) / span.clamp(min=1e-6)).split(1, dim=-1)
    turn, apart = boxes[..., 6:] - truth[..., 6:], (boxes[..., :3] - truth[..., :3]).square().sum(-1, keepdim=True)
    return 1 - x * y * z * (1 - turn.sin().abs()) + 1.25 * (1 - turn.cos().abs()) + apart


def initialise(*stacks: nn.Module, last_std: float | None = None) -> None:
    """Xavier's normal weights and zero biases; the very last layer's weights get `last_std`."""
    layers = [own for stack in stacks for own in stack.modules() if isinstance(own, nn.Linear | nn.Conv1d)]
    for layer in layers:
        nn.init.xavier_normal_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    if last_std:
        nn.init.normal_(layers[-1].weight, std=last_std)


def output_stack(c_in: int, widths: Widths, c_out: int, dropout: float) -> nn.Sequential:
    """On `[N, C, 1]`, with a dropout after the first block only, as checkpoints number the layers."""
    stack = fully_connected(c_in, widths[:1], as_conv=True).append(nn.Dropout(dropout))
    return stack.extend(fully_connected(widths[0], widths[1:], as_conv=True)).append(nn.Conv1d(widths[-1], c_out, 1))
