"""The detector."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pcdet.config.registry import UNKNOWN_NAME_FIX
from pcdet.config.settings import Settings, parse_settings
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import REGISTRIES, SLOTS, Component, DenseHead, Layout
from pcdet.models.foreign import adopt
from pcdet.models.grid_check import check_grid
from pcdet.models.mirroring import mirrored
from pcdet.models.post_processing import Candidates, Detections, PostProcessing, count_recalled, select_detections

Block = dict[str, Any]
_SECOND_STAGES = ("POINT_HEAD", "ROI_HEAD")


class ModelSettings(Settings):
    name: str = "Detector"  # only a label: the slots decide what is built
    vfe: Block | None = None
    backbone_3d: Block | None = None
    map_to_bev: Block | None = None
    pfe: Block | None = None
    backbone_2d: Block | None = None
    dense_head: Block
    point_head: Literal[None] = None
    roi_head: Literal[None] = None
    post_processing: PostProcessing = PostProcessing()


class Detector(nn.Module):
    """Built from a config's MODEL block, and the layout of the data that it will see."""

    dense_head: DenseHead
    global_step: Tensor

    def __init__(self, model_cfg: Mapping[str, Any], layout: Layout) -> None:
        super().__init__()
        _check_names(model_cfg)
        self.settings = parse_settings(ModelSettings, model_cfg, "MODEL")
        self.layout = layout
        self.register_buffer("global_step", torch.zeros(1, dtype=torch.int64))
        for slot, attribute in SLOTS.items():
            if (block := getattr(self.settings, slot.lower())) is not None:
                if issubclass(kind := REGISTRIES[slot].classes[block["NAME"]], Component):
                    component = REGISTRIES[slot].build(block, f"MODEL.{slot}", layout)
                else:
                    component = adopt(kind, slot, block, self.layout, list(self.children()))
                self.add_module(attribute, component)
                layout = component.layout
        check_grid(layout)
        if not self.dense_head.selects_detections:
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
        # Geometry and losses are kept out of half precision.
        device = self.global_step.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            return self._losses(predictions, batch) if self.training else self._detections(predictions, batch)

    def _predict(self, batch: Batch) -> tuple[Batch, Any]:
        batch = batch.copy()
        for component in self.children():
            if component is not self.dense_head:
                batch = component(batch)
        return batch, self.dense_head(batch)

    def _losses(self, predictions: Any, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor], Block]:
        terms = self.dense_head.losses(predictions, batch)
        total = torch.stack(list(terms.values())).sum()
        detached = {name: term.detach() for name, term in {**terms, "rpn_loss": total}.items()}
        return {"loss": total}, {**self.dense_head.logged(predictions), **detached}, {}

    def _detections(self, predictions: Any, batch: Batch) -> tuple[list[Detections], dict[str, int]]:
        settings, decoded = self.settings.post_processing, self.dense_head.decode(predictions)
        detections = select_detections(decoded, settings) if isinstance(decoded, Candidates) else decoded
        boxes = [found["pred_boxes"] for found in detections]
        return detections, count_recalled(boxes, batch["gt_boxes"].unbind(), settings) if "gt_boxes" in batch else {}


def _check_names(model_cfg: Mapping[str, Any]) -> None:
    """Name every missing component at once."""
    problems = []
    for slot in (*SLOTS, *_SECOND_STAGES):
        if not isinstance(block := model_cfg.get(slot), Mapping):
            continue
        if slot in _SECOND_STAGES:
            problems.append(f"MODEL.{slot}: {block.get('NAME')} is not implemented, nor is any second stage")
        elif block.get("NAME") not in REGISTRIES[slot]:
            problems.append(REGISTRIES[slot].describe_unknown(block.get("NAME"), f"MODEL.{slot}.NAME"))
    if problems:
        raise ConfigError("\n  ".join(problems), fix=UNKNOWN_NAME_FIX)
