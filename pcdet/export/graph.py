"""The part of a pillar model that ONNX can hold, with plain tensors in and out."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from pcdet.errors import PcdetError
from pcdet.models import Batch, Detector
from pcdet.models.backbones_3d.dsvt_backbone import DSVT
from pcdet.models.dense_heads.anchor_head import AnchorHead
from pcdet.models.dense_heads.center_head import CenterHead
from pcdet.models.vfe.pillar_groups import SortedPoints
from pcdet.models.vfe.pillars import DynPillarVFE, PillarVFE
from pcdet.sparse import SparseModule

OUTPUT_NAMES = ("boxes", "scores")
_PADDED_INPUT_NAMES = ("voxels", "voxel_num_points", "voxel_coords")


class PillarGraph(nn.Module):
    """Runs a detector from one frame's pillars to a box and class scores for every anchor or cell, before NMS.

    Its three inputs are a batch's `voxels`, `voxel_num_points` and `voxel_coords`, or for a dynamic encoder the fields
    of `SortedPoints`. Its outputs are boxes, `[N, 7 or 9]`, and scores from 0 to 1, `[N, classes]`.

    Args:
        model: The detector.

    Raises:
        PcdetError: If the model has parts that ONNX cannot hold.
    """

    def __init__(self, model: Detector) -> None:
        super().__init__()
        _check_exportable(model)
        self.model = model
        self._is_padded = isinstance(model.vfe, PillarVFE)

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        """Make the inputs, by their names in the file, from a batch of one frame."""
        encoder = self.model.vfe
        if isinstance(encoder, DynPillarVFE):
            return encoder.sort(batch["points"])._asdict()
        return {name: cast(dict[str, Tensor], batch)[name] for name in _PADDED_INPUT_NAMES}

    def dynamic_shapes(self) -> tuple[dict[int, Any], ...]:
        """Name the first axis of each input, whose length differs from scan to scan."""
        pillars = {0: torch.export.Dim("pillars")}
        if self._is_padded:
            return pillars, pillars, pillars
        points = {0: torch.export.Dim("points")}
        return points, points, pillars

    def forward(self, points: Tensor, grouping: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        batch: dict[str, Any] = {"batch_size": 1}
        if self._is_padded:
            batch.update(zip(_PADDED_INPUT_NAMES, (points, grouping, coords), strict=True))
        else:
            batch["sorted_points"] = SortedPoints(points, grouping, coords)
        boxes, logits = self.model.candidates_of(cast(Batch, batch))
        return boxes[0], logits[0].sigmoid()


def _check_exportable(model: Detector) -> None:
    fix = "train a pillar model, such as `pcdet init --encoder pillars` writes"
    if model.settings.image_backbone:
        raise PcdetError("the model uses camera images, which an exported file does not take", fix=fix)
    if any(isinstance(module, SparseModule) for module in model.modules()):
        raise PcdetError("the model has sparse convolutions, and ONNX has no operator for those", fix=fix)
    if model.settings.roi_head:
        raise PcdetError("the model has a second stage, which needs a rotated NMS, and ONNX has none", fix=fix)
    has_pillar_encoder = model.settings.vfe and isinstance(model.vfe, PillarVFE | DynPillarVFE)
    if any(isinstance(module, DSVT) for module in model.modules()):
        raise PcdetError("DSVT's sets have sizes that depend on the scan, so it cannot be exported", fix=fix)
    if not has_pillar_encoder or not isinstance(model.dense_head, AnchorHead | CenterHead):
        raise PcdetError("only pcdet's pillar encoders with its anchor or centre heads can be exported", fix=fix)
