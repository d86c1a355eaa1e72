"""`pcdet export --end_to_end`, run in plain onnxruntime. Tracing a sparse model takes a minute."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from harness.runs import ROOT, TINY, pcdet, tiny_experiment
from pcdet.datasets import Scene, collate
from pcdet.errors import ConfigError, PcdetError
from pcdet.export import whole_model
from pcdet.export.end_to_end import ToModelFrame, ToScanFrame, coordinate_type
from pcdet.export.onnx_model import export_onnx
from pcdet.export.tracing import trace
from pcdet.inference import Cloud, Predictor
from pcdet.structures.geometry import wrap_angle

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::pcdet.inference.UnfamiliarScanWarning")]


@pytest.fixture(scope="module")
def scan(scenes):
    return np.fromfile(scenes / "training" / "velodyne" / "000008.bin", np.float32).reshape(-1, 4)


def untrained(config, scan, point_range="[0, -6.4, -3, 12.8, 6.4, 1]"):
    """With BatchNorm fitted to the scan, so that the input reaches the scores."""
    experiment = tiny_experiment(
        "", config, DATA_CONFIG__POINT_CLOUD_RANGE=point_range, MODEL__POST_PROCESSING__SCORE_THRESH=0.01
    )
    model = experiment.build_model()
    for layer in model.modules():
        if hasattr(layer, "running_mean"):
            layer.momentum = 1.0
    scene = Scene("scan", scan, np.zeros((0, 7), np.float32), np.zeros(0, str))
    with torch.no_grad():
        model.first_stage(
            collate([experiment.pipelines[False](scene, np.random.default_rng(0))], model.layout.class_names)
        )
    state = model.state_dict()
    for name in state:
        if name.endswith("running_var"):  # or a channel that was constant would amplify any other scan without bound
            state[name] = state[name] + state[name].mean()
    return Predictor(experiment, {"model_state": state}, Path("a.pth"), torch.device("cpu"))


def run(content, **inputs):
    return onnxruntime.InferenceSession(content).run(None, inputs)


def domains(graph):
    inner = [domains(entry.g) for node in graph.node for entry in node.attribute if entry.HasField("g")]
    return {node.domain for node in graph.node}.union(*inner)


def assert_best_boxes_agree(file, predictor, points):
    """Far from any point, an untrained model's scores tie."""
    boxes, scores, labels = run(file, points=points)
    expected = predictor(points)
    np.testing.assert_allclose(scores[:5], expected.scores[:5], atol=2e-3)
    is_distinct = np.isclose(expected.scores[:5, None], expected.scores, atol=1e-5, rtol=0).sum(1) == 1
    errors = (boxes[:5] - expected.boxes[:5])[is_distinct]
    errors[:, 6] = wrap_angle(errors[:, 6])
    np.testing.assert_allclose(errors, 0, atol=2e-3)
    assert np.array_equal(np.array(predictor.class_names)[labels[:5] - 1][is_distinct], expected.names[:5][is_distinct])
    return is_distinct.sum()


@pytest.mark.parametrize("name", ["pointpillar", "pillarnet", "voxelnext"])
def test_each_family_on_a_scan_on_one_point_and_on_none(name, scan, tmp_path):
    predictor = untrained(ROOT / f"cfgs/kitti_models/{name}.yaml", scan)
    agreement = whole_model.export_end_to_end(predictor, [Cloud.from_columns(scan)], tmp_path / "a.onnx")
    assert agreement.boxes > 0
    assert domains(onnx.load(tmp_path / "a.onnx").graph) == {""}
    assert assert_best_boxes_agree(tmp_path / "a.onnx", predictor, scan[:-1]) > 0
    for points in ([[5, 1, -1, 0.5]], [[np.nan] * 4, [500, 0, 0, 0]], np.zeros((0, 4))):
        assert_best_boxes_agree(tmp_path / "a.onnx", predictor, np.float32(points))


def test_second_from_the_command_line_to_the_manuals_example_and_its_score(
    clean_run, scenes, scan, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    checkpoint = clean_run.output / "ckpt" / "best.pth"
    result = pcdet("export", "--ckpt", checkpoint, "--end_to_end", "--out", "model.onnx", "--intensity_range", 0, 2)
    assert result.status == 0, result.output
    content = Path("model.onnx").read_bytes()
    assert not [folder for folder in (scenes, ROOT) if f"{folder}/".encode() in content]

    expected = Predictor.from_checkpoint(checkpoint, "cpu", intensity_range=(0, 2))(scan).scores
    np.testing.assert_allclose(run(content, points=scan)[1], expected, atol=1e-5)
    np.testing.assert_allclose(Predictor.from_checkpoint("model.onnx")([scan, scan])[1].scores, expected, atol=1e-5)
    scan.tofile("scan.bin")
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text(), re.DOTALL)[1], names)
    assert names["name"] == "Car"

    data = "--set", "DATA_CONFIG.DATA_PATH", scenes
    result = pcdet("test", "--ckpt", "model.onnx", "--output_dir", "out", *data)
    assert result.status == 0, result.output
    assert json.loads(Path("out/eval/epoch_onnx/val/default/metrics.json").read_text())["frames/empty_or_failed"] == 0
    assert (
        "fixed in this file"
        in pcdet("test", "--ckpt", "model.onnx", *data, "MODEL.POST_PROCESSING.SCORE_THRESH", 0.5).output
    )
    with pytest.raises(ConfigError, match="float32"):
        Predictor.from_checkpoint("model.onnx", precision="bfloat16")
    shutil.copy(checkpoint, "other.onnx")
    with pytest.raises(PcdetError, match="end_to_end"):
        Predictor.from_checkpoint("other.onnx")


def test_a_sparse_centerpoint_without_its_ends(scan, tmp_path):
    predictor = untrained(ROOT / "cfgs/kitti_models/centerpoint.yaml", scan)
    assert export_onnx(predictor.model, predictor.experiment, [], tmp_path / "a.onnx") < 1e-3


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (TINY, {"ORIGIN": (4e5, 5e6, 90), "INTENSITY_RANGE": (10, 200)}),
        (TINY, {"ORIGIN": "each_scan", "SCALE": 0.5, "ROTATION": (0.1, 3, 1)}),
        (TINY, {"ORIGIN": "ground"}),
        (ROOT / "cfgs/nuscenes_models/cbgs_pp_centerpoint.yaml", {}),
        (ROOT / "cfgs/waymo_models/centerpoint_4frames.yaml", {}),
    ],
    ids=["survey", "tilted", "ground", "nuscenes", "waymo"],
)
def test_the_ends_do_what_the_predictor_does(config, keys):
    experiment = tiny_experiment("", config)
    state = {"model_state": experiment.build_model().state_dict()}
    predictor = Predictor(experiment, state, Path("a.pth"), torch.device("cpu"))._with_scan_keys(keys)
    scans = predictor._scan_settings
    columns = len(predictor.data_settings.point_feature_encoding.src_feature_list)
    stored = np.random.default_rng(0).normal(0, 20, (500, columns))
    stored[:, :3] += 0 if isinstance(scans.origin, str) else scans.origin
    stored[:, 3:] = np.abs(5 * stored[:, 3:]).round()
    stored[3, 1] = stored[4, 3] = np.nan
    points = torch.from_numpy(stored).to(coordinate_type(scans))

    first = trace(
        ToModelFrame(experiment.pipelines[False], scans).eval(), {"points": points}, ["N"], ["placed", "origin"]
    )
    assert len(run(first.SerializeToString(), points=points[:0].numpy())[0]) == 0
    placed, origin = run(first.SerializeToString(), points=points.numpy())
    expected, expected_origin = predictor.place(Cloud.from_columns(points.numpy()))
    scene = Scene("scan", expected, np.zeros((0, 7), np.float32), np.zeros(0, str))
    np.testing.assert_allclose(origin, expected_origin, rtol=0, atol=1e-9)
    np.testing.assert_allclose(placed, experiment.pipelines[False](scene, np.random.default_rng(0)).points, atol=1e-5)

    boxes = 6 * torch.rand(5, 9) - 3
    last = trace(
        ToScanFrame(scans).eval(), {"found": boxes, "origin": torch.from_numpy(origin)}, ["K", None], ["boxes"]
    )
    expected = scans.mounting.stored_boxes(boxes.numpy() + np.pad(origin, (0, 6)))
    np.testing.assert_allclose(
        run(last.SerializeToString(), found=boxes.numpy(), origin=origin)[0], expected, rtol=0, atol=1e-5
    )


def test_a_file_whose_boxes_differ_is_not_written(scan, tmp_path, monkeypatch):
    predictor = untrained(ROOT / "cfgs/kitti_models/centerpoint_dyn_pillar.yaml", scan)
    forward = ToScanFrame.forward
    monkeypatch.setattr(ToScanFrame, "forward", lambda self, boxes, origin: forward(self, boxes, origin + 0.01))
    with pytest.raises(PcdetError, match="boxes, so nothing was written"):
        whole_model.export_end_to_end(predictor, [], tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())
