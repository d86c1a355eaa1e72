"""Models that use cameras, from training to a prediction and its picture."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from harness.runs import BEVFUSION, MSMDFUSION, ROOT, pcdet, tiny_experiment
from pcdet.datasets.custom.cameras import cameras_beside
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.errors import ConfigError, DataError
from pcdet.inference import Predictor
from pcdet.io.checkpoints import write_checkpoint
from pcdet.structures import Camera
from pcdet.visualization.camera_pictures import box_edges

pytestmark = pytest.mark.filterwarnings("ignore::pcdet.inference.UnfamiliarScanWarning")


def untrained(experiment, path):
    """With BatchNorm fitted to one batch, so that the input reaches the scores."""
    model = experiment.build_model()
    for layer in model.modules():
        if hasattr(layer, "running_mean"):
            layer.momentum = 1.0
    with torch.no_grad():
        model(experiment.samples(training=False).load(Request(0, [0])).batch)
    write_checkpoint(path, {"model_state": model.state_dict(), "config": experiment.resolved_config()})
    return Predictor.from_checkpoint(path)


def best_scores(prediction):
    assert len(prediction.scores) >= 3
    return prediction.scores[:3]


def as_evaluation_has_them(predictor):
    with torch.no_grad():
        [found], _ = predictor.model(predictor.experiment.samples(training=False).load(Request(0, [0])).batch)
    return found["pred_scores"].sort(descending=True).values[:3].numpy()


EVERY_SCORE = {"MODEL__POST_PROCESSING__SCORE_THRESH": 0, "MODEL__POST_PROCESSING__NMS_CONFIG__NMS_PRE_MAXSIZE": 200}


def test_bevfusion_takes_cameras_from_beside_the_scan_or_as_arrays(coloured_cars, tmp_path):
    predictor = untrained(tiny_experiment(coloured_cars, BEVFUSION, **EVERY_SCORE), tmp_path / "a.pth")
    predictor.warm_up()
    scan = coloured_cars / "lidar" / "000004.bin"
    expected = as_evaluation_has_them(predictor)
    np.testing.assert_allclose(best_scores(predictor(scan)), expected, atol=1e-5)

    points = np.fromfile(scan, np.float32).reshape(-1, 4)
    cameras = [Camera(camera.image_from_lidar, Image.open(camera.image)) for camera in cameras_beside(scan)]
    np.testing.assert_allclose(best_scores(predictor(points, cameras=cameras)), expected, atol=1e-5)
    assert not np.allclose(best_scores(predictor(points, cameras=[])), expected, atol=1e-5)
    with pytest.raises(DataError, match="needs each scan's cameras"):
        predictor(points)
    with pytest.raises(DataError, match="missing"):
        predictor(points, cameras=[cameras[0].replace(image="absent.png")])


def test_msmdfusion_takes_2d_detections_from_its_file_or_with_the_cameras(coloured_cars, tmp_path):
    predictor = untrained(tiny_experiment(coloured_cars, MSMDFUSION, **EVERY_SCORE), tmp_path / "a.pth")
    scan = coloured_cars / "lidar" / "000004.bin"
    expected = best_scores(predictor(scan))
    index = predictor.experiment.pipelines[False].camera_loader.detections
    cameras = []
    for camera in cameras_beside(scan):
        cameras.append(camera.replace(image=Image.open(camera.image), detections=index.in_image(camera.image, 160, 64)))
    assert np.array_equal(best_scores(predictor(scan, cameras=cameras)), expected)
    assert not np.allclose(
        best_scores(predictor(scan, cameras=[own.replace(detections=[]) for own in cameras])), expected
    )
    with pytest.raises(ConfigError, match="no 2D detections"):
        predictor(scan, cameras=[own.replace(detections=None) for own in cameras])


def test_virconv_makes_its_virtual_points_from_the_scans_camera(two_frames, tmp_path):
    keys = {"DATA_CONFIG__POINT_CLOUD_RANGE": "[8, -2, -3, 12, 2, 1]", "MODEL__POST_PROCESSING__SCORE_THRESH": 0}
    experiment = tiny_experiment(two_frames, ROOT / "cfgs/kitti_models/virconv_l.yaml", **keys)
    predictor = untrained(experiment, tmp_path / "a.pth")
    scan = two_frames / "training" / "velodyne" / "000008.bin"
    source, cameras = experiment.source(training=False), [camera.replace(image=None) for camera in cameras_beside(scan)]
    expected = best_scores(predictor.detect(source.points(0), None, None, cameras=cameras))
    np.testing.assert_allclose(best_scores(predictor(scan)), expected, atol=1e-5)
    np.testing.assert_allclose(best_scores(predictor(source.scan_file(0), cameras=cameras)), expected, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("config", [BEVFUSION, MSMDFUSION], ids=lambda path: path.stem)
def test_a_run_with_a_missing_image_then_predictions_and_pictures(config, camera_data, tmp_path):
    (camera_data / "camera/left/000001.png").unlink()
    out, data = tmp_path / "out", ("--set", "DATA_CONFIG.DATA_PATH", camera_data)
    result = pcdet("train", "--cfg", config, "--output_dir", out, "--epochs", 2, "--workers", 1, *data)
    assert result.status == 0, result.output
    [incident] = map(json.loads, (out / "incidents.jsonl").read_text().splitlines())
    assert (incident["cause"], incident["frames"]) == ("unreadable_image", ["000001"])
    assert (out / "preview_cameras.png").is_file()
    is_oracle = "frames/with_oracle_masks" in json.loads((out / "metrics.json").read_text())
    assert is_oracle == ("oracle's" in next(out.glob("train_*.log")).read_text()) == (config == MSMDFUSION)

    checkpoint = "--ckpt", out / "ckpt" / "best.pth"
    result = pcdet("predict", camera_data / "lidar", *checkpoint, "--out", tmp_path / "found")
    assert (result.status, "left/000001.png: the image is missing" in result.output) == (1, True), result.output
    assert len(list((tmp_path / "found").iterdir())) == 5
    assert pcdet("show", "--cfg", config, *checkpoint, "--count", 1, "--out", tmp_path / "shown", *data).status == 0
    assert len(list((tmp_path / "shown").glob("*_cameras.png"))) == 1


def test_show_draws_a_folders_labels_on_its_images(coloured_cars, tmp_path):
    assert pcdet("show", coloured_cars, "--frames", "000000", "--out", tmp_path).status == 0
    picture = np.asarray(Image.open(tmp_path / "000000_cameras.png").convert("RGB")).astype(int)
    assert (np.abs(picture - [0x3D, 0xDC, 0x84]).sum(2) < 40).sum() > 200


def test_a_boxs_edges_end_where_they_pass_behind_the_camera():
    camera = Camera(np.array([[50.0, -100, 0, 0], [50, 0, -100, 0], [1, 0, 0, 0]]))
    ahead, beside, behind = box_edges(np.array([[x, 2, 0, 4, 2, 2, 0.0] for x in (12, 0, -9)]), camera)
    np.testing.assert_allclose([ahead.min((0, 1)), ahead.max((0, 1))], [[20, 40], [50 - 100 / 14, 60]])
    assert np.nanmax(beside[..., 0]) == pytest.approx(0)  # a corner behind the camera would land on the right
    assert np.isnan(behind).all()


@pytest.mark.long
def test_the_shipped_msmdfusion_takes_a_step_on_the_real_frame_and_all_of_it_learns(shared, tmp_path):
    root = shutil.copytree(shared / "data" / "nuscenes_cameras", tmp_path / "nuscenes")
    keys = {"DATA_PATH": root, "VERSION": "v1.0-mini", "BALANCED_RESAMPLING": False}
    keys["VIRTUAL_POINTS.DETECTIONS_2D"] = "boxes_2d.json"
    overrides = [own for key, value in keys.items() for own in (f"DATA_CONFIG.{key}", value)]
    arguments = "--epochs", 1, "--batch_size", 1, "--workers", 0, "--no_validation", "--output_dir", tmp_path / "out"
    config = ROOT / "cfgs/nuscenes_models/msmdfusion.yaml"
    result = pcdet("train", "--cfg", config, *arguments, "--set", *overrides, "MODEL.IMAGE_BACKBONE.INIT_CFG", "null")
    assert result.status == 0, result.output
    assert "Incidents: none" in next((tmp_path / "out").glob("train_*.log")).read_text()

    checkpoint = torch.load(tmp_path / "out/ckpt/checkpoint_epoch_1.pth")
    model = tiny_experiment(root, config).build_model()
    learning = [own for name, own in model.named_parameters() if not name.startswith(("backbone_3d", "image_backbone"))]
    moments = [state["exp_avg"] for state in checkpoint["optimizer_state"]["state"].values()]
    assert len(moments) == len(learning)
    assert all(moment.any() and moment.isfinite().all() for moment in moments)
