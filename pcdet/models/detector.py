"""The detector."""

import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from pcdet.config.registry import UNKNOWN_NAME_FIX
from pcdet.config.settings import Settings, parse_settings
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import REGISTRIES, SLOTS, Component, DenseHead, Layout
from pcdet.models.grid_check import check_grid
from pcdet.models.keypoints.point_head import PointHeadSimple
from pcdet.models.postprocess.selection import Candidates, Detections, PostProcessing, count_recalled, select_detections
from pcdet.models.postprocess.tta import mirrored
from pcdet.models.roi_heads.proposals import Rois
from pcdet.models.roi_heads.roi_head import RoIHead

Block = dict[str, Any]


class ModelSettings(Settings):
    name: str = "Detector"  # only a label: the slots decide what is built
    vfe: Block | None = None
    backbone_3d: Block | None = None
    map_to_bev: Block | None = None
    pfe: Block | None = None
    backbone_2d: Block | None = None
    dense_head: Block
    point_head: Block | None = None
    roi_head: Block | None = None
    post_processing: PostProcessing = PostProcessing()


class Detector(nn.Module):
    """Built from a config's MODEL block, and the layout of the data that it will see."""

    dense_head: DenseHead
    point_head: PointHeadSimple
    roi_head: RoIHead
    global_step: Tensor

    def __init__(self, model_cfg: Mapping[str, Any], layout: Layout) -> None:
        super().__init__()
        _check_names(model_cfg)
        self.settings = parse_settings(ModelSettings, model_cfg, "MODEL")
        self.layout = layout = layout.replace(point_channels=layout.channels)
        self.register_buffer("global_step", torch.zeros(1, dtype=torch.int64))
        for slot, attribute in SLOTS.items():
            if (block := getattr(self.settings, slot.lower())) is not None:
                if issubclass(kind := REGISTRIES[slot].classes[block["NAME"]], Component):
                    component = REGISTRIES[slot].build(block, f"MODEL.{slot}", layout)
                else:
                    from pcdet.compat.modules import adopt

                    component = adopt(kind, slot, block, self.layout, list(self.children()))
                self.add_module(attribute, component)
                layout = component.layout
        check_grid(layout)
        has_candidates = self.settings.roi_head or not self.dense_head.selects_detections
        if has_candidates and not self.settings.post_processing.box_fusion:
            self.settings.post_processing.needed_nms()

    def loss_normalisers(self, batch: Batch) -> dict[str, float]:
        """See `DenseHead.normalisers`. On a batch that is still on the host, this waits for no device."""
        return {name: float(value) for name, value in self.dense_head.normalisers(batch["gt_boxes"]).items()}

    def forward(self, batch: Batch) -> Any:
        """In training mode `({"loss": total}, terms, {})`, otherwise `(detections, recall counts)`.

        The caller's batch is not changed. The terms are detached tensors, so that nothing waits for the device.
        """
        batch, predictions = self._predict(batch)
        if self.dense_head.mirrors and not self.training:
            images = [self._predict(mirrored(batch, signs, self.layout))[1] for signs in self.dense_head.mirrors]
            predictions = self.dense_head.merge_mirrored(predictions, images)
        if self.settings.point_head:
            batch = self.point_head(batch)
        return self._losses(predictions, batch) if self.training else self._detections(predictions, batch)

    def _predict(self, batch: Batch) -> tuple[Batch, Any]:
        batch = batch.copy()
        for component in itertools.takewhile(lambda own: own is not self.dense_head, self.children()):
            batch = component(batch)
        return batch, self.dense_head(batch)

    def _full_precision(self) -> AbstractContextManager[Any]:
        """Geometry and losses are kept out of half precision."""
        device = self.global_step.device.type
        return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()

    def _propose(self, predictions: Any) -> Rois:
        with self._full_precision(), torch.no_grad():
            return self.roi_head.propose(self.dense_head.candidates(predictions))

    def _losses(self, predictions: Any, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor], Block]:
        with self._full_precision():
            stages = {"rpn_loss": self.dense_head.losses(predictions, batch)}
            if self.settings.point_head:
                stages["point_loss"] = self.point_head.losses(batch)
        if self.settings.roi_head:
            matched = self.roi_head.targets(self._propose(predictions), batch["gt_boxes"])
            answers = self.roi_head(batch, matched.rois.boxes)
            with self._full_precision():
                stages["rcnn_loss"] = self.roi_head.losses(answers, matched)
        sums = {name: torch.stack(list(terms.values())).sum() for name, terms in stages.items()}
        detached = {name: term.detach() for terms in (*stages.values(), sums) for name, term in terms.items()}
        return {"loss": torch.stack(list(sums.values())).sum()}, {**self.dense_head.logged(predictions), **detached}, {}

    def _detections(self, predictions: Any, batch: Batch) -> tuple[list[Detections], dict[str, int]]:
        settings, rois = self.settings.post_processing, self._propose(predictions) if self.settings.roi_head else None
        answers = self.roi_head(batch, rois.boxes) if rois else []
        with self._full_precision():
            decoded = self.roi_head.decode(answers, rois) if rois else self.dense_head.decode(predictions)
            detections = select_detections(decoded, settings) if isinstance(decoded, Candidates) else decoded
            if "gt_boxes" not in batch:
                return detections, {}
            labels = batch["gt_boxes"].unbind()
            recall = count_recalled([found["pred_boxes"] for found in detections], labels, settings)
            return detections, recall | (count_recalled(rois.boxes.unbind(), labels, settings, "roi") if rois else {})


def _check_names(model_cfg: Mapping[str, Any]) -> None:
    """Name every missing component at once."""
    blocks = {slot: block for slot in SLOTS if isinstance(block := model_cfg.get(slot), Mapping)}
    unknown = {slot: block.get("NAME") for slot, block in blocks.items() if block.get("NAME") not in REGISTRIES[slot]}
    if problems := [REGISTRIES[slot].describe_unknown(name, f"MODEL.{slot}.NAME") for slot, name in unknown.items()]:
        raise ConfigError("\n  ".join(problems), fix=UNKNOWN_NAME_FIX)
