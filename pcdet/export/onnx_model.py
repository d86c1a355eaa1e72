"""Writes a pillar model as an ONNX file, once onnxruntime has been seen to agree with torch."""

import contextlib
import io
import itertools
import json
import logging
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcdet.config.yaml_format import plain
from pcdet.datasets import Scene, collate
from pcdet.errors import PcdetError, import_extra
from pcdet.experiment import Experiment
from pcdet.export.graph import OUTPUT_NAMES, PillarGraph
from pcdet.io.atomic import write_bytes
from pcdet.models import Batch, Detector
from pcdet.structures.geometry import Array, wrap_angle

FORMAT_VERSION = 1
TOLERANCE = 1e-3
_OPSET = 18
_COMPARED_BOXES = 200  # the best of each scan
_MADE_UP_POINTS = (3000, 1, 300, 20_000)  # the first is traced
_STACK_TRACE_KEY = "pkg.torch.onnx.stack_trace"


def export_onnx(model: Detector, experiment: Experiment, scans: Iterable[Array], path: Path) -> float:
    """Write a model as an ONNX file, if onnxruntime agrees with torch on it.

    The file takes one frame's pillars and gives every box with its class scores, before NMS. Its metadata has the
    config as JSON, under `pcdet`.

    Args:
        model: A pillar model with an anchor or centre head. It is moved to the CPU, and put in evaluation mode.
        experiment: The model's config.
        scans: Scans to compare on, each `[P, columns]` in the model's frame. Made-up ones of several sizes are added.
        path: The file to write.

    Returns:
        The largest difference between the two, in a score or in one of the best boxes' values.

    Raises:
        PcdetError: If the model cannot be exported, the libraries are missing, or the difference is above `TOLERANCE`.
    """
    graph = PillarGraph(model.cpu()).eval()
    import_extra("onnx", "export", "the export")
    import_extra("onnxscript", "export", "the export")
    onnxruntime = import_extra("onnxruntime", "export", "the export")

    all_scans = itertools.chain(_made_up_scans(experiment), scans)
    examples = (graph.inputs(_as_batch(points, experiment)) for points in all_scans)
    traced_example = next(examples)
    content = _serialise(graph, traced_example, experiment)

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    worst = float(np.max([_difference(graph, session, inputs) for inputs in examples]))
    if not worst <= TOLERANCE:  # NaN fails too
        problem = f"onnxruntime differs from torch by {worst:.2g}, so nothing was written"
        raise PcdetError(problem, path=path, fix="check that the model's weights are finite, or try newer versions")
    write_bytes(path, content)
    return worst


def _serialise(graph: PillarGraph, example: dict[str, Tensor], experiment: Experiment) -> bytes:
    """Trace the graph on an example. The file is for handing on, so it names none of this machine's folders."""
    with _quietly():
        program = torch.onnx.export(
            graph,
            tuple(example.values()),
            input_names=list(example),
            output_names=list(OUTPUT_NAMES),
            dynamic_shapes=graph.dynamic_shapes(),
            opset_version=_OPSET,
            dynamo=True,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.pop(_STACK_TRACE_KEY, None)
    metadata = {"format_version": FORMAT_VERSION, "config": _portable_config(experiment)}
    program.model.metadata_props["pcdet"] = json.dumps(metadata)
    return program.model_proto.SerializeToString()


def _portable_config(experiment: Experiment) -> dict[str, Any]:
    """The config, with only the last name of an absolute DATA_PATH, such as a checkpoint holds."""
    config = plain(experiment.config)
    data_path = PureWindowsPath(str(config["DATA_CONFIG"].get("DATA_PATH", "")))  # it reads both kinds of separator
    if data_path.root:
        config["DATA_CONFIG"] = config["DATA_CONFIG"] | {"DATA_PATH": data_path.name}
    return config


def _made_up_scans(experiment: Experiment) -> Iterator[Array]:
    """Points that are spread evenly over the range."""
    settings = experiment.pipelines[False].settings
    rng = np.random.default_rng(0)
    for count in _MADE_UP_POINTS:
        points = rng.random((count, settings.columns), np.float32)
        points[:, :3] = rng.uniform(settings.point_cloud_range[:3], settings.point_cloud_range[3:], (count, 3))
        yield points


def _as_batch(points: Array, experiment: Experiment) -> Batch:
    scene = Scene("scan", points, np.zeros((0, 7), np.float32), np.zeros(0, str))
    processed = experiment.pipelines[False](scene, np.random.default_rng(0))
    return collate([processed], experiment.class_names)


@torch.no_grad()
def _difference(graph: PillarGraph, session: Any, inputs: dict[str, Tensor]) -> float:
    """The largest difference between torch and onnxruntime on one scan, in any score or in the best boxes."""
    boxes, scores = graph(*inputs.values())
    onnx_boxes, onnx_scores = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    score_errors = onnx_scores - scores.numpy()
    best = np.argsort(-scores.numpy().max(1), kind="stable")[:_COMPARED_BOXES]
    box_errors = onnx_boxes[best] - boxes.numpy()[best]
    box_errors[:, 6] = wrap_angle(box_errors[:, 6])
    return float(np.maximum(np.abs(box_errors).max(), np.abs(score_errors).max()))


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
