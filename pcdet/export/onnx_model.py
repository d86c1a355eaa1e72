"""Writes a model as an ONNX file that ends before NMS, once onnxruntime has been seen to agree with torch."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcdet.datasets import Scene, collate
from pcdet.errors import PcdetError
from pcdet.experiment import Experiment
from pcdet.export.graph import OUTPUT_NAMES, CandidateGraph, without_flip_testing
from pcdet.export.metadata import add_metadata, made_up_scans
from pcdet.export.tracing import trace
from pcdet.inference.exported import open_session
from pcdet.io.atomic import write_bytes
from pcdet.models import Batch, Detector
from pcdet.structures.geometry import Array, wrap_angle

TOLERANCE = 1e-3
_COMPARED_BOXES = 200  # the best of each scan


def export_onnx(model: Detector, experiment: Experiment, scans: Iterable[Array], path: Path) -> float:
    """Write a model as an ONNX file, if onnxruntime agrees with torch on it.

    The file takes one frame's voxels and gives every box with its class scores, before NMS. Its metadata has the
    config as JSON, under `pcdet`.

    Args:
        model: A one-stage model with an anchor, centre or voting head. It is moved to the CPU, in evaluation mode.
        experiment: The model's config.
        scans: Scans to compare on, each `[P, columns]` in the model's frame. Made-up ones of several sizes are added.
        path: The file to write.

    Returns:
        The largest difference between the two, in a score or in one of the best boxes' values.

    Raises:
        PcdetError: If the model cannot be exported, the libraries are missing, or the difference is above `TOLERANCE`.
    """
    graph = CandidateGraph(model.cpu()).eval()
    all_scans = itertools.chain(made_up_scans(experiment), scans)
    examples = (graph.inputs(_as_batch(points, experiment)) for points in all_scans)
    with without_flip_testing(model):
        traced = trace(graph, next(examples), graph.rows, OUTPUT_NAMES)
        add_metadata(traced, experiment.config)
        content = traced.SerializeToString()
        session = open_session(content)
        worst = float(np.max([_difference(graph, session, inputs) for inputs in examples]))
    if not worst <= TOLERANCE:  # NaN fails too
        problem = f"onnxruntime differs from torch by {worst:.2g}, so nothing was written"
        raise PcdetError(problem, path=path, fix="check that the model's weights are finite, or try newer versions")
    write_bytes(path, content)
    return worst


def _as_batch(points: Array, experiment: Experiment) -> Batch:
    scene = Scene("scan", points, np.zeros((0, 7), np.float32), np.zeros(0, str))
    processed = experiment.pipelines[False](scene, np.random.default_rng(0))
    return collate([processed], experiment.class_names)


@torch.no_grad()
def _difference(graph: CandidateGraph, session: Any, inputs: dict[str, Tensor]) -> float:
    """The largest difference between torch and onnxruntime on one scan, in any score or in the best boxes."""
    boxes, scores = (values.numpy() for values in graph(*inputs.values()))
    onnx_boxes, onnx_scores = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    padding = len(onnx_scores) - len(scores)  # a file's voting head has all its rows even for a tiny scan
    score_errors = onnx_scores - np.pad(scores, ((0, padding), (0, 0)))

    best = np.argsort(-scores.max(1), kind="stable")[:_COMPARED_BOXES]
    best = best[scores[best].any(1)]
    box_errors = onnx_boxes[best] - boxes[best]
    box_errors[:, 6] = wrap_angle(box_errors[:, 6])
    return float(np.maximum(np.abs(box_errors).max(initial=0), np.abs(score_errors).max()))
