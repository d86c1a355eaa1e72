"""A model from its voxels to its boxes before NMS, with plain tensors in and out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from torch import Tensor, nn

from pcdet.console import log
from pcdet.errors import PcdetError
from pcdet.models import Batch, Detector
from pcdet.models.backbones_3d.dsvt_backbone import DSVT
from pcdet.models.dense_heads.anchor_head import AnchorHead
from pcdet.models.dense_heads.center_base import CenterHeadBase
from pcdet.models.dense_heads.voting_head import VotingHead
from pcdet.models.vfe.mean import MeanVFE
from pcdet.models.vfe.pillar_groups import SortedPoints
from pcdet.models.vfe.pillars import DynPillarVFE, PillarVFE

OUTPUT_NAMES = ("boxes", "scores")
_PADDED_INPUT_NAMES = ("voxels", "voxel_num_points", "voxel_coords")


class CandidateGraph(nn.Module):
    """Runs a detector from one frame's voxels to a box and class scores for every anchor or cell, before NMS.

    Its three inputs are a batch's `voxels`, `voxel_num_points` and `voxel_coords`, or for a dynamic encoder the fields
    of `SortedPoints`. Its outputs are boxes, `[N, 7 or 9]`, and scores from 0 to 1, `[N, classes]`.

    Args:
        model: The detector.

    Raises:
        PcdetError: If the model has parts that ONNX cannot hold.
    """

    def __init__(self, model: Detector) -> None:
        super().__init__()
        check_exportable(model)
        self.model = model
        self._is_padded = not isinstance(model.vfe, DynPillarVFE)

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        """Make the inputs, by their names in the file, from a batch of one frame."""
        encoder = self.model.vfe
        if isinstance(encoder, DynPillarVFE):
            return encoder.sort(batch["points"])._asdict()
        return {name: cast(dict[str, Tensor], batch)[name] for name in _PADDED_INPUT_NAMES}

    @property
    def rows(self) -> tuple[str, str, str]:
        """The name of each input's first axis, whose length differs from scan to scan."""
        if self._is_padded:
            return "pillars", "pillars", "pillars"
        return "points", "points", "pillars"

    def forward(self, points: Tensor, grouping: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        batch: dict[str, Any] = {"batch_size": 1}
        if self._is_padded:
            batch.update(zip(_PADDED_INPUT_NAMES, (points, grouping, coords), strict=True))
        else:
            batch["sorted_points"] = SortedPoints(points, grouping, coords)
        boxes, logits = self.model.candidates_of(cast(Batch, batch))
        return boxes[0], logits[0].sigmoid()


def check_exportable(model: Detector) -> None:
    """Raise a `PcdetError` unless it is a one-stage convolutional model on LiDAR alone."""
    fix = "export a one-stage model: SECOND, PointPillars, PillarNet, CenterPoint, VoxelNeXt or the starter's"
    if model.settings.image_backbone or any(
        "image_from_lidar" in getattr(part, "needs", ()) for part in model.children()
    ):
        raise PcdetError("the model uses camera images, which an exported file does not take", fix=fix)
    if model.settings.roi_head:
        raise PcdetError("the model has a second stage, which cannot be exported", fix=fix)
    if any(isinstance(module, DSVT) for module in model.modules()):
        raise PcdetError("DSVT's sets have sizes that depend on the scan, so it cannot be exported", fix=fix)
    has_known_encoder = model.settings.vfe and isinstance(model.vfe, MeanVFE | PillarVFE | DynPillarVFE)
    if not has_known_encoder or not isinstance(model.dense_head, AnchorHead | CenterHeadBase | VotingHead):
        raise PcdetError(
            "only pcdet's voxel and pillar encoders with anchor, centre or voting heads can be exported", fix=fix
        )


@contextmanager
def without_flip_testing(model: Detector) -> Iterator[None]:
    """A file runs the network once. Within this block so does the model, and the log says so if that is a change."""
    head = model.dense_head
    if head is None or not head.mirrors:
        yield
        return
    log.warning("The file leaves out the config's flip testing, so it is quicker, and its boxes differ a little")
    mirrors = head.mirrors
    head.mirrors = ()
    try:
        yield
    finally:
        head.mirrors = mirrors
