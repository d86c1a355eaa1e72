"""Images and calibrations as users have them, and what happens when they are not right."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from harness.runs import BEVFUSION, pcdet, tiny_experiment
from pcdet.datasets.custom.cameras import cameras_beside
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.errors import DataError
from pcdet.io import images
from pcdet.io.scans import read_cloud
from pcdet.models.batch_parts import select_frames
from pcdet.structures.cameras import inside_image

LIDAR_ALONE = {f"MODEL__{slot}": "null" for slot in ("IMAGE_BACKBONE", "NECK", "VTRANSFORM", "FUSER")}


def load(root, frames=2, training=False, **overrides):
    experiment = tiny_experiment(root, BEVFUSION, **overrides)
    return experiment.samples(training).for_model(experiment.build_model()).load(Request(0, range(frames)))


def edit_calibration(root, change, name="left"):
    path = root / "calib" / "camera" / f"{name}.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    return path


def test_images_travel_as_bytes_and_split_with_their_frames(coloured_cars):
    batch = load(coloured_cars).batch
    assert (batch["camera_images"].dtype, batch["camera_images"].shape) == (torch.uint8, (2, 2, 64, 160, 3))
    second = select_frames(batch, [1])
    assert np.array_equal(second["camera_images"][0, 1], Image.open(coloured_cars / "camera/right/000005.png"))
    assert second["camera_projections"].shape == (1, 2, 3, 4)


def test_a_model_without_cameras_reads_no_image_and_gets_the_same_points(camera_data):
    with_images = load(camera_data, training=True).batch
    for file in camera_data.glob("camera/*/*"):
        file.write_bytes(b"")
    loaded = load(camera_data, training=True, **LIDAR_ALONE)
    assert ("camera_images" in loaded.batch, loaded.incidents) == (False, [])
    assert torch.equal(loaded.batch["gt_boxes"], with_images["gt_boxes"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path: path.write_bytes(b"GIF89a"), "damaged"),
        (lambda path: Image.new("I;16", (160, 64)).save(path), "8 bits"),
    ],
)
def test_an_unreadable_image_is_an_incident_and_the_frame_does_without(camera_data, damage, message):
    damage(camera_data / "camera/left/000005.png")
    loaded = load(camera_data)
    [incident] = loaded.incidents
    assert (incident.cause.value, incident.action.value, incident.frames) == (
        "unreadable_image",
        "drop_camera",
        ["000005"],
    )
    assert "left/000005.png" in incident.detail
    assert message in incident.detail
    assert loaded.batch["camera_projections"].flatten(2).any(2).tolist() == [[True, True], [False, True]]


def test_a_huge_image_is_refused_before_it_is_decoded(coloured_cars, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(DataError, match="more than 1,000 pixels"):
        images.read_image(coloured_cars / "camera/left/000000.png")


def test_cameras_can_be_chosen_and_ordered(coloured_cars):
    both = load(coloured_cars).batch["camera_images"]
    chosen = load(coloured_cars, DATA_CONFIG__CAMERA_CONFIG__CAMERAS="[right, back]")
    assert torch.equal(chosen.batch["camera_images"][:, 0], both[:, 1])
    assert "no image from back" in chosen.incidents[0].detail


def test_images_of_any_size_mode_and_suffix_get_the_models_size(camera_data):
    path = camera_data / "camera/left/000004.png"
    Image.open(path).convert("L").resize((333, 77)).save(path.with_suffix(".JPG"))
    path.unlink()
    loaded = load(camera_data)
    assert loaded.incidents == []
    assert loaded.batch["camera_images"][0, 0].flatten(1).amin(1).min() > 0  # nothing was filled with black


def as_matrix(values):
    return np.reshape(values, (4, 4))


@pytest.mark.parametrize(
    "spelling",
    [
        lambda own: {
            "intrinsic": np.reshape(own["intrinsic"], (3, 3)).tolist(),
            "extrinsic": as_matrix(own["extrinsic"]).tolist(),
        },
        lambda own: {"intrinsic": own["intrinsic"], "lidar_to_camera": own["extrinsic"][:12]},
        lambda own: {
            "intrinsic": own["intrinsic"],
            "camera_to_lidar": np.linalg.inv(as_matrix(own["extrinsic"])).tolist(),
        },
    ],
)
def test_other_spellings_of_a_calibration(camera_data, spelling):
    [expected, _] = cameras_beside(camera_data / "lidar/000000.bin")
    edit_calibration(camera_data, spelling)
    [camera, _] = cameras_beside(camera_data / "lidar/000000.bin")
    np.testing.assert_allclose(camera.image_from_lidar, expected.image_from_lidar, atol=1e-9)


def test_a_frames_own_calibration_comes_first(camera_data):
    (camera_data / "calib/camera/left").mkdir()
    (camera_data / "calib/camera/left/000001.json").write_text(json.dumps({"extrinsic": np.eye(4).tolist()}))
    usual, own = (cameras_beside(camera_data / f"lidar/00000{frame}.bin")[0] for frame in range(2))
    assert own.project(np.array([[0, 0, 2.0]])).tolist() == [[80, 16, 2]]
    assert not np.allclose(usual.image_from_lidar, own.image_from_lidar)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: own | {"extrinsic": as_matrix(own["extrinsic"]).T.tolist()}, "end in 0, 0, 0, 1"),
        (lambda own: own | {"intrinsic": np.reshape(own["intrinsic"], (3, 3)).T.tolist()}, "end in 0, 0, 1"),
        (lambda own: own | {"intrinsic": [1, 2]}, "9 finite numbers"),
        (lambda own: {"intrinsic": own["intrinsic"]}, "'extrinsic' is missing"),
        (lambda own: [], "calibration"),
    ],
)
def test_a_malformed_calibration_is_named(camera_data, change, message):
    path = edit_calibration(camera_data, change)
    with pytest.raises(DataError, match=message) as caught:
        load(camera_data)
    assert caught.value.path == path


def test_a_folder_without_cameras_is_refused(camera_data):
    shutil.rmtree(camera_data / "calib")
    with pytest.raises(DataError, match="no frame has a camera"):
        load(camera_data)


def test_sampled_objects_draw_a_warning(coloured_cars, caplog):
    steps = "[{NAME: gt_sampling, SAMPLE_GROUPS: {red_car: 9}}]"
    load(coloured_cars, training=True, DATA_CONFIG__DATA_AUGMENTOR__AUG_CONFIG_LIST=steps)
    assert "do not show the objects that gt_sampling" in caplog.text


def test_check_names_a_blind_camera_and_a_missing_image(camera_data, tmp_path):
    def check():
        arguments = "--output_dir", tmp_path / "out", "--json", tmp_path / "a.json"
        pcdet("check", "--cfg", BEVFUSION, *arguments, "--set", "DATA_CONFIG.DATA_PATH", camera_data)
        return {own["kind"]: own for own in json.loads((tmp_path / "a.json").read_text())["findings"] if own["serious"]}

    assert check() == {}
    backwards = np.diag([-1, 1, -1, 1])
    path = edit_calibration(
        camera_data, lambda own: own | {"extrinsic": (backwards @ as_matrix(own["extrinsic"])).tolist()}
    )
    (camera_data / "camera/right/000000.png").unlink()
    findings = check()
    assert f"{path}: the calibration of the camera left puts no point" in findings["blind_camera"]["text"]
    assert findings["unreadable_images"]["frames"] == ["000000"]
    assert (tmp_path / "out" / "check_cameras.png").is_file()


def test_sustechpoints_own_cameras_each_see_a_part_of_the_scan(shared):
    scan = shared / "data/labelling_tools/sustechpoints/lidar/000950.pcd"
    cameras = cameras_beside(scan)
    assert [camera.name for camera in cameras] == ["front", "left", "right"]
    for camera in cameras:
        assert 0.02 < inside_image(camera.project(read_cloud(scan).xyz), 2048, 1536).mean() < 0.5
