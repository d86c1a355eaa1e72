"""From a folder of one's own to predictions, pictures and an exported model."""

import json
import pickle
import re
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.runs import drives_experiment, pcdet
from pcdet.datasets.custom.project import read_project
from pcdet.errors import PcdetError
from pcdet.export.onnx_model import export_onnx
from pcdet.inference import Cloud, Predictor, UnfamiliarScanWarning
from pcdet.ops import voxelize

pytestmark = pytest.mark.filterwarnings("error::pcdet.inference.UnfamiliarScanWarning")


@pytest.fixture(scope="module")
def run(own_data, tmp_path_factory):
    """A read-only folder is trained on for one epoch, and its config and data then go away."""
    folder = tmp_path_factory.mktemp("run")
    (data := shutil.copytree(own_data, folder / "data")).chmod(0o555)
    assert (
        pcdet(
            "init", data, "--out", folder / "my.yaml", "--size", "small", "--encoder", "pillars", "--head", "anchor"
        ).status
        == 0
    )
    flags = "--cfg", folder / "my.yaml", "--output_dir", folder, "--epochs", 1, "--device", "cpu", "--set"
    changes = "MODEL.POST_PROCESSING.SCORE_THRESH", 0, "MODEL.POST_PROCESSING.NMS_CONFIG.NMS_PRE_MAXSIZE", 30
    result = pcdet("train", "--no_supervisor", *flags, *changes, "DATA_CONFIG.MAP_CLASS_TO_KITTI", "{car: Car}")
    assert (result.status, "warning" in result.output) == (0, False), result.output
    assert sorted(path.relative_to(data) for path in data.rglob("*")) == sorted(
        p.relative_to(own_data) for p in own_data.rglob("*")
    )
    data.chmod(0o755)
    shutil.rmtree(data)
    (folder / "my.yaml").unlink()
    return folder


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor.from_checkpoint(run / "ckpt" / "best.pth", "cpu")


def test_validation_gives_figures_and_pictures(run):
    assert {"mAP", "car/AP_distance", "Car_bev/easy_R40"} <= json.loads((run / "metrics.json").read_text()).keys()
    assert sorted(EventAccumulator(str(run / "tensorboard")).Reload().Tags()["images"]) == [
        "val/precision_recall",
        "val/preview",
    ]


def test_a_checkpoint_alone_gives_validations_boxes_in_the_scans_coordinates(run, predictor, own_data):
    record = pickle.loads(next(run.glob("eval/*/*/val/result.pkl")).read_bytes())[0]
    points = np.load(path := own_data / "points" / f"{record['frame_id']}.npy")
    for scan in (path, points, torch.from_numpy(np.vstack([points, np.full(4, np.nan)]))):
        np.testing.assert_allclose(predictor(scan).boxes[:, :6], record["boxes_lidar"][:, :6], atol=1e-4)
    shift = np.array([5e5, 54e5, 300])
    origin = predictor.data_settings.scans.origin + shift
    far = Predictor.from_checkpoint(run / "ckpt" / "best.pth", origin=tuple(origin), intensity_range=(0, 510))
    found = far(np.column_stack([points[:, :3] + shift, 2 * points[:, 3]]), score_threshold=record["score"][2] - 1e-6)
    np.testing.assert_allclose(found.boxes[:3, :3] - shift, record["boxes_lidar"][:3, :3], atol=1e-3)
    assert len(found.scores) < len(record["score"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda points: points + np.array([0, 0, 0.9, 0]), r"ground is at z = 0\.[89]"),
        (lambda points: points * [1, 1, 1, 256], "--intensity_range"),
        (lambda points: points[:, :3], "--intensity_range"),
        (lambda points: points[::20], "fine-tune"),
        (lambda points: points * [1000, 1000, 1, 1], "0% of its"),
        (lambda points: points[:0], "0% of its 0 points"),
    ],
)
def test_an_unfamiliar_scan_draws_a_warning(predictor, own_data, change, message):
    with pytest.warns(UnfamiliarScanWarning) as caught:
        predictor(change(np.load(own_data / "points" / "000000.npy")))
    assert any(re.search(message, str(warning.message)) for warning in caught)


@pytest.mark.parametrize("kind", ["text", "sustechpoints", "labelcloud", "supervisely"])
def test_prelabels_read_back_and_are_never_overwritten(run, predictor, own_data, tmp_path, kind):
    (tmp_path / "points").mkdir()
    scan = shutil.copy(own_data / "points" / "000001.npy", tmp_path / "points")
    flags = (
        "--ckpt",
        run / "ckpt" / "best.pth",
        tmp_path / "points",
        "--out",
        tmp_path / "labels",
        "--format",
        kind,
        "--score_threshold",
        0,
    )
    assert [pcdet("predict", *flags, *more).status for more in ([], [], ["--overwrite"])] == [0, 1, 0]
    np.testing.assert_allclose(read_project(tmp_path).frames[0].labels.boxes, predictor(scan).boxes, atol=1e-4)


def test_a_bad_scan_does_not_stop_the_others(run, own_data, tmp_path):
    (tmp_path / "a.pcd").write_text("damaged")
    flags = (
        "--ckpt",
        run / "ckpt" / "best.pth",
        tmp_path / "a.pcd",
        own_data / "points" / "000001.npy",
        "--out",
        tmp_path,
    )
    for _ in range(2):
        result = pcdet("predict", *flags)
        assert (result.status, "a.pcd: the header has no end" in result.output) == (1, True)
    assert json.loads((tmp_path / "000001.json").read_text())["objects"][0].keys() == {"name", "score", "box"}


def test_fine_tuning_from_other_classes_leaves_only_the_last_layers(runner, clean_run):
    anchor = (
        "anchor_sizes: [[4, 2, 2]], anchor_bottom_heights: [-1.7], matched_threshold: 0.5, unmatched_threshold: 0.3"
    )
    anchors = (
        "MODEL.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG",
        f"[{{class_name: Van, {anchor}}}, {{class_name: Car, {anchor}}}]",
    )
    result = runner.train(
        "--epochs",
        1,
        "--pretrained_model",
        clean_run.output / "ckpt" / "best.pth",
        "--set",
        "CLASS_NAMES",
        "Van,Car",
        *anchors,
    )
    assert (result.status, "6 of another shape: dense_head.conv_cls" in result.output, "missing" in result.output) == (
        0,
        True,
        False,
    )


def test_show_writes_pictures_and_recordings(run, own_data, tmp_path, monkeypatch):
    flags = own_data, "--frames", "000002", "--ckpt", run / "ckpt" / "best.pth", "--out", tmp_path
    assert (pcdet("show", *flags).status, (tmp_path / "000002.png").read_bytes()[:4]) == (0, b"\x89PNG")
    assert pcdet("show", *flags, "--rrd", tmp_path / "a.rrd").status == 0
    assert (tmp_path / "a.rrd").stat().st_size > 50_000
    monkeypatch.setitem(sys.modules, "rerun", None)
    assert "pip install 'pcdet[viewer]'" in pcdet("show", own_data, "--viewer").output


def test_the_exported_model_gives_the_predictors_best_box(run, predictor, own_data, tmp_path):
    result = pcdet("export", "--ckpt", run / "ckpt" / "best.pth", "--out", tmp_path / "a.onnx")
    assert result.status == 0, result.output
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    for rows in (slice(None), slice(None, None, 2)):
        scan = np.load(own_data / "points" / "000001.npy")[rows]
        points, origin = predictor.place(Cloud.from_columns(scan))
        voxels = voxelize(torch.from_numpy(points), predictor.model.layout.grid, *predictor.model.layout.voxel_caps)
        inputs = {
            "voxels": voxels.points,
            "voxel_num_points": voxels.counts,
            "voxel_coords": torch.nn.functional.pad(voxels.coords, (1, 0)),
        }
        boxes, scores = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        best = predictor(scan)
        assert scores.max() == pytest.approx(best.scores[0], abs=1e-5)
        assert np.abs(boxes[:, :6] + np.pad(origin, (0, 3)) - best.boxes[0, :6]).max(1).min() < 1e-3


def test_dynamic_pillars_with_a_centre_head_are_exported_and_a_wrong_file_is_not(tmp_path, monkeypatch):
    experiment = drives_experiment("")
    assert export_onnx(experiment.build_model(), experiment, [], tmp_path / "a.onnx") < 1e-3
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *own: [output + 0.01 for output in run(*own)])
    with pytest.raises(PcdetError, match="nothing was written"):
        export_onnx(experiment.build_model(), experiment, [], tmp_path / "b.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]


def test_a_sparse_model_says_why_it_cannot_be_exported(clean_run, tmp_path):
    result = pcdet("export", "--ckpt", clean_run.output / "ckpt" / "best.pth", "--out", tmp_path / "a.onnx")
    assert (result.status, "ONNX has no operator for those" in result.output) == (1, True)
