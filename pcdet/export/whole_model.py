"""Writes the file of `--end_to_end`, once onnxruntime has been seen to agree with a `Predictor`."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pcdet.errors import PcdetError
from pcdet.export.end_to_end import Network, ToModelFrame, ToScanFrame, coordinate_type, recorded_predictions
from pcdet.export.graph import without_flip_testing
from pcdet.export.metadata import add_metadata, made_up_scans
from pcdet.export.onnx_model import TOLERANCE
from pcdet.export.tracing import trace
from pcdet.inference import Cloud, Prediction, Predictor
from pcdet.inference.exported import NETWORK_INPUT, NETWORK_OUTPUTS, OUTER_STAGES, open_session
from pcdet.io.atomic import write_bytes
from pcdet.structures.geometry import Array, wrap_angle

_PREDICTIONS = "predictions"  # an output for the check alone
_TIE = 1e-5  # between scores
_MOST_UNMATCHED = 0.05  # of the boxes, beyond one: a pair may lie right at the threshold of NMS


class Agreement(NamedTuple):
    """How close onnxruntime came to torch.

    Attributes:
        largest_error: In a raw prediction of the head, as a share of its size where that is above 1, or in a box.
        boxes: How many of torch's final boxes were compared. Those whose scores tie with others are not.
        unmatched: How many boxes only one of the two had.
    """

    largest_error: float
    boxes: int
    unmatched: int


def export_end_to_end(predictor: Predictor, scans: Iterable[Cloud], path: Path) -> Agreement:
    """Write one ONNX file that takes a raw scan and gives its final boxes.

    Args:
        predictor: On the CPU, with the keys of SCANS that the file is to have.
        scans: To compare on, beside made-up ones of several sizes.
        path: The file to write.

    Raises:
        PcdetError: If the model cannot be exported, the libraries are missing, or the two differ.
    """
    examples = _made_up_clouds(predictor)
    with without_flip_testing(predictor.model):
        model = _joined_stages(predictor, _as_input(predictor, next(examples)))
        session = open_session(model.SerializeToString())
        each = [_compare(predictor, session, cloud) for cloud in itertools.chain(examples, scans)]
    errors, boxes, unmatched = zip(*each, strict=True)
    agreement = Agreement(float(np.max(errors)), sum(boxes), sum(unmatched))

    fix = "check that the model's weights are finite, or try newer versions"
    if not agreement.largest_error <= TOLERANCE:  # NaN fails too
        problem = f"onnxruntime differs from torch by {agreement.largest_error:.2g}, so nothing was written"
        raise PcdetError(problem, path=path, fix=fix)
    if agreement.unmatched > 1 + _MOST_UNMATCHED * agreement.boxes:
        problem = f"onnxruntime and torch differ in {agreement.unmatched} of {agreement.boxes} boxes"
        raise PcdetError(f"{problem}, so nothing was written", path=path, fix=fix)
    write_bytes(path, _finished(model, predictor).SerializeToString())
    return agreement


def _joined_stages(predictor: Predictor, example: Array) -> Any:
    """The stages are traced one by one, so that the network can be cut out of the file again."""
    network = Network(predictor.model).eval()
    to_model = ToModelFrame(predictor.experiment.pipelines[False], predictor._scan_settings).eval()
    points = torch.from_numpy(example)
    first = trace(to_model, {"points": points}, ["N"], [NETWORK_INPUT, "origin"])

    placed, origin = to_model(points)
    middle = trace(network, {NETWORK_INPUT: placed}, ["M"], [*NETWORK_OUTPUTS, _PREDICTIONS])
    columns = middle.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    inputs = {NETWORK_OUTPUTS[0]: torch.ones(5, columns), "origin": origin}
    last = trace(ToScanFrame(predictor._scan_settings).eval(), inputs, ["K", None], ["boxes"])
    return _join(first, middle, last)


def _join(first: Any, middle: Any, last: Any) -> Any:
    """The stages' inputs and outputs already have each other's names."""
    import onnx

    stages = _with_prefix(first.graph, OUTER_STAGES[0]), middle.graph, _with_prefix(last.graph, OUTER_STAGES[1])
    nodes = [node for stage in stages for node in stage.node]
    constants = [constant for stage in stages for constant in stage.initializer]
    outputs = [*last.graph.output, *middle.graph.output[1:]]
    for output in outputs[:-1]:
        output.type.tensor_type.shape.dim[0].dim_param = "K"
    borders = [*middle.graph.input, middle.graph.output[0]]
    graph = onnx.helper.make_graph(nodes, "pcdet", first.graph.input, outputs, constants, value_info=borders)
    return onnx.helper.make_model(graph, opset_imports=middle.opset_import, ir_version=middle.ir_version)


def _with_prefix(graph: Any, prefix: str) -> Any:
    """The graph with inner names that no other stage has. It still reads and writes the plain ones."""
    import onnx

    inner = onnx.compose.add_prefix_graph(graph, prefix)
    for value in graph.input:
        inner.node.insert(0, onnx.helper.make_node("Identity", [value.name], [prefix + value.name]))
    for value in graph.output:
        inner.node.append(onnx.helper.make_node("Identity", [prefix + value.name], [value.name]))
    return inner


def _finished(model: Any, predictor: Predictor) -> Any:
    """With its metadata, and without what only the check needed."""
    import onnx
    import onnxscript.optimizer

    scans = predictor._scan_settings.model_dump(mode="json", by_alias=True)
    in_config = predictor.data_settings.scan_settings.model_dump(mode="json", by_alias=True)
    del model.graph.output[-1]
    onnxscript.optimizer.remove_unused_nodes(model)
    add_metadata(
        model,
        predictor.experiment.config,
        end_to_end=True,
        class_names=list(predictor.class_names),
        features=list(predictor.data_settings.point_feature_encoding.src_feature_list),
        scans={key: value for key, value in scans.items() if value != in_config[key]},
        thresholds=predictor.suggested_thresholds,
        scan_profile=predictor._training_profile,
    )
    onnx.checker.check_model(model)
    return model


def _made_up_clouds(predictor: Predictor) -> Iterator[Cloud]:
    """In the scans' own coordinates. The last is empty."""
    scans = predictor._scan_settings
    features = predictor.data_settings.point_feature_encoding.src_feature_list
    origin = np.zeros(3) if isinstance(scans.origin, str) else np.array(scans.origin)
    for points in made_up_scans(predictor.experiment):
        stored = points.astype(float)
        stored[:, :3] = scans.mounting.tilted_points(stored[:, :3] + origin) / scans.scale
        if scans.intensity_range and "intensity" in features:
            column = features.index("intensity")
            stored[:, column] = np.interp(stored[:, column], (0, 1), scans.intensity_range)
        yield Cloud.from_columns(stored)
    yield Cloud.from_columns(np.zeros((0, len(features))))


def _as_input(predictor: Predictor, cloud: Cloud) -> Array:
    """`[N, C]`, with zeros for a feature that the scan lacks."""
    names = predictor.data_settings.point_feature_encoding.src_feature_list[3:]
    features = [np.zeros(len(cloud)) if values is None else values for values in cloud.features(names)]
    return (
        torch.from_numpy(np.column_stack([cloud.xyz, *features])).to(coordinate_type(predictor._scan_settings)).numpy()
    )


def _compare(predictor: Predictor, session: Any, cloud: Cloud) -> Agreement:
    points = _as_input(predictor, cloud)
    boxes, scores, labels, predictions = session.run(None, {"points": points})
    found = Prediction(boxes.astype(float), np.array(predictor.class_names)[labels - 1], scores)
    with recorded_predictions(predictor.model) as recorded:
        expected = predictor.detect(*predictor.place(Cloud.from_columns(points)), None)

    error = 0.0
    for values in recorded[:1]:  # there are none for an empty scan
        error = np.inf
        if values.shape == predictions.shape:
            error = (np.abs(predictions - values.numpy()) / np.abs(values.numpy()).clip(min=1)).max()
    misses = _distances_to_nearest(expected, found, predictor.scale)
    extras = _distances_to_nearest(found, expected, predictor.scale)
    unmatched = int((misses > TOLERANCE).sum() + (extras > TOLERANCE).sum())
    return Agreement(np.max([error, *misses[misses <= TOLERANCE]]), len(misses), unmatched)


def _distances_to_nearest(these: Prediction, others: Prediction, scale: float) -> Array:
    """For each of `these` boxes whose score ties with no other, its largest difference from its closest partner."""
    is_distinct = (np.abs(these.scores[:, None] - these.scores) < _TIE).sum(1) == 1
    boxes, names, scores = (values[is_distinct] for values in these)
    if len(boxes) == 0 or len(others.boxes) == 0:  # for an empty scan, a predictor's boxes lack any velocities
        return np.full(len(boxes), np.inf)
    differences = (boxes[:, None] - others.boxes) * scale
    differences[..., 6] = wrap_angle(boxes[:, None, 6] - others.boxes[:, 6])
    distances = np.maximum(np.abs(differences).max(2), np.abs(scores[:, None] - others.scores))
    return np.where(names[:, None] == others.names, distances, np.inf).min(1)
