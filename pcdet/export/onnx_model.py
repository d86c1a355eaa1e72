"""Pillar models as ONNX files."""

import contextlib
import io
import itertools
import json
import logging
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcdet.config.yaml_format import plain
from pcdet.datasets import Scene, collate
from pcdet.errors import PcdetError, import_extra
from pcdet.experiment import Experiment
from pcdet.io.atomic import write_bytes
from pcdet.models import Batch, Detector
from pcdet.models.dense_heads.anchor_head import AnchorHead
from pcdet.models.dense_heads.center_head import CenterHead
from pcdet.models.vfe.pillars import DynPillarVFE, PillarVFE
from pcdet.sparse import SparseModule
from pcdet.structures.geometry import Array, wrap_angle

FORMAT_VERSION = 1
TOLERANCE = 1e-3
_COMPARED_BOXES = 200  # the best of each scan
_MADE_UP_POINTS = (3000, 1, 300, 20_000)  # the first is traced


class _Graph(nn.Module):
    """From one frame's pillars to a box and class scores for every anchor or cell, before NMS."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model, self.encoder = model, _pillar_encoder(model)

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        if isinstance(self.encoder, PillarVFE):
            return {key: batch[key] for key in ("voxels", "voxel_num_points", "voxel_coords")}
        return dict(zip(("points", "point_pillars", "pillar_coords"), self.encoder.sort(batch["points"]), strict=True))

    def forward(self, points: Tensor, grouping: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.encoder.encode(self.encoder.pillars(points, grouping, coords), {"batch_size": 1})
        *middle, head = list(self.model.children())[1:]
        for component in middle:
            batch = component(batch)
        assert self.model.dense_head is not None
        boxes, logits = self.model.dense_head.candidates(head(batch))
        return boxes[0], logits[0].sigmoid()


def _pillar_encoder(model: Detector) -> PillarVFE | DynPillarVFE:
    encoder, fix = getattr(model, "vfe", None), "train a pillar model, such as `pcdet init --encoder pillars` writes"
    if any(isinstance(module, SparseModule) for module in model.modules()):
        raise PcdetError("the model has sparse convolutions, and ONNX has no operator for those", fix=fix)
    if model.settings.roi_head:
        raise PcdetError("the model has a second stage, which needs a rotated NMS, and ONNX has none", fix=fix)
    if not isinstance(encoder, PillarVFE | DynPillarVFE) or not isinstance(model.dense_head, AnchorHead | CenterHead):
        raise PcdetError("only pcdet's pillar encoders with its anchor or centre heads can be exported", fix=fix)
    return encoder


def export_onnx(model: Detector, experiment: Experiment, scans: Iterable[Array], path: Path) -> float:
    """The file is written only if onnxruntime agrees with torch. Returns their largest difference.

    They are compared on `scans`, which are in the model's frame, and on made-up ones of several sizes.
    """
    graph = _Graph(model.cpu()).eval()
    _, _, runtime = (import_extra(name, "export", "the export") for name in ("onnx", "onnxscript", "onnxruntime"))
    examples = (graph.inputs(_batch(points, experiment)) for points in itertools.chain(_made_up(experiment), scans))
    pillars, first = torch.export.Dim("pillars"), next(examples)
    points = pillars if isinstance(graph.encoder, PillarVFE) else torch.export.Dim("points")
    with _quietly():
        program = torch.onnx.export(
            graph,
            tuple(first.values()),
            input_names=list(first),
            output_names=["boxes", "scores"],
            dynamic_shapes=({0: points}, {0: points}, {0: pillars}),
            opset_version=18,
            dynamo=True,
        )
    assert program is not None
    facts = {"format_version": FORMAT_VERSION, "config": plain(experiment.config)}
    program.model.metadata_props["pcdet"] = json.dumps(facts)
    content = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    if not (worst := float(np.max([_difference(graph, session, inputs) for inputs in examples]))) <= TOLERANCE:
        problem = f"onnxruntime differs from torch by {worst:.2g}, so nothing was written"
        raise PcdetError(problem, path=path, fix="check that the model's weights are finite, or try newer versions")
    write_bytes(path, content)
    return worst


def _made_up(experiment: Experiment) -> Iterator[Array]:
    settings, rng = experiment.pipelines[False].settings, np.random.default_rng(0)
    for count in _MADE_UP_POINTS:
        points = rng.random((count, settings.columns), np.float32)
        points[:, :3] = rng.uniform(settings.point_cloud_range[:3], settings.point_cloud_range[3:], (count, 3))
        yield points


def _batch(points: Array, experiment: Experiment) -> Batch:
    scene = Scene("scan", points, np.zeros((0, 7), np.float32), np.zeros(0, str))
    return collate([experiment.pipelines[False](scene, np.random.default_rng(0))], experiment.class_names)


@torch.no_grad()
def _difference(graph: _Graph, session: Any, inputs: dict[str, Tensor]) -> float:
    boxes, scores = (output.numpy() for output in graph(*inputs.values()))
    their_boxes, their_scores = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    best = np.argsort(-scores.max(1), kind="stable")[:_COMPARED_BOXES]
    error = their_boxes[best] - boxes[best]
    error[:, 6] = wrap_angle(error[:, 6])
    return float(np.maximum(np.abs(error).max(), np.abs(their_scores - scores).max()))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on each of its passes."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
