"""Whatever is done to a frame, each point stays on the pixel that shows it."""

import json
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from harness.runs import BEVFUSION, drives_experiment, tiny_experiment
from pcdet.datasets import Pipeline, Scene
from pcdet.datasets.box_points import box_masks
from pcdet.datasets.transforms.steps import AUGMENTATIONS
from pcdet.errors import DataError
from pcdet.io.images import read_image
from pcdet.structures import Camera, Detection2D
from pcdet.structures.cameras import inside_image

WIDTH, HEIGHT = 240, 120
STEPS = {
    "random_world_flip": {"ALONG_AXIS_LIST": ["x", "y"]},
    "random_world_rotation": {"WORLD_ROT_ANGLE": 3},
    "random_world_scaling": {"WORLD_SCALE_RANGE": [0.7, 1.4]},
    "random_world_translation": {"NOISE_TRANSLATE_STD": 2},
    "random_world_frustum_dropout": {"INTENSITY_RANGE": [0, 0.2], "DIRECTION": ["top", "left"]},
    "random_local_frustum_dropout": {"INTENSITY_RANGE": [0, 0.2], "DIRECTION": ["top"]},
    "random_local_pyramid_aug": {
        "DROP_PROB": 0.5,
        "SPARSIFY_PROB": 0.5,
        "SPARSIFY_MAX_NUM": 5,
        "SWAP_PROB": 0,
        "SWAP_MAX_NUM": 5,
    },
    "imgaug": {"ROT_LIM": [-20, 20], "RAND_FLIP": True},
}


def camera_towards(bearing):
    """Its image spells out each pixel's column in red and its row in green."""
    rows, columns = np.indices((HEIGHT, WIDTH))
    image = np.dstack([columns, rows, np.full_like(rows, 255)]).astype(np.uint8)
    rotation = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]]) @ Rotation.from_euler("z", -bearing).as_matrix()
    intrinsics = [[150, 0, 115], [0, 140, 55], [0, 0, 1]]
    detections = [Detection2D("car", 0.5, (60, 20, 180, 100))]
    return Camera.from_calibration(
        intrinsics, np.column_stack([rotation, [0.2, -0.3, 0.1]]), image, detections=detections
    )


def shown_pixels(camera, pixels):
    """What the image spells at the positions that lie well inside what it shows, and which those are."""
    height, width, _ = camera.image.shape
    is_shown = inside_image(pixels, width, height)
    columns, rows = pixels[is_shown, :2].astype(int).T
    colours = camera.image[rows, columns]
    is_shown[is_shown] = colours[:, 2] == 255
    return colours[colours[:, 2] == 255, :2] + 0.5, is_shown


def test_every_augmentation_is_tried_here_or_draws_the_warning():
    built_in = {name: kind for name, kind in AUGMENTATIONS.classes.items() if kind.__module__.startswith("pcdet.")}
    assert {name for name, kind in built_in.items() if not kind.moves_objects} == STEPS.keys()


@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=8), st.booleans(), st.integers(0, 1000))
def test_augmentations_in_any_order_keep_points_on_their_pixels(names, training, seed):
    rng = np.random.default_rng(seed)
    xyz = rng.uniform([-20, -20, -2], [20, 20, 2], (600, 3))
    points = np.column_stack([xyz, np.arange(len(xyz))]).astype(np.float32)  # the intensity names the point
    cameras = (camera_towards(0), camera_towards(2))
    scene = Scene("a", points, np.array([[9, 0, 0, 6, 6, 3, 0.4]], np.float32), np.array(["car"]), cameras=cameras)
    data = {
        "DATASET": "CustomDataset",
        "DATA_PATH": "",
        "POINT_CLOUD_RANGE": [-99, -99, -99, 99, 99, 99],
        "CAMERA_CONFIG": {"IMAGE": {"FINAL_DIM": [90, 200], "RESIZE_LIM_TRAIN": [0.7, 1.3]}},
        "VIRTUAL_POINTS": {"SEEDS": 5},
        "DATA_AUGMENTOR": [{"NAME": name, **STEPS[name]} for name in names],
        "DATA_PROCESSOR": [{"NAME": "shuffle_points"}, {"NAME": "image_calibrate"}, {"NAME": "image_normalize"}],
    }
    pipeline = Pipeline(data, ["car"], training)
    result = pipeline(scene, np.random.default_rng(seed))
    assert np.array_equal(pipeline(scene, np.random.default_rng(seed), images=False).points, result.points)

    for before, after in zip(cameras, result.cameras, strict=True):
        pixels = after.project(result.points)
        spelt, is_shown = shown_pixels(after, pixels)
        expected = before.project(xyz[result.points[is_shown, 3].astype(int)])
        assert len(expected) > 5
        np.testing.assert_allclose(pixels[is_shown, 2], expected[:, 2], atol=1e-3)
        # Sizes are rounded down, and each rotation takes the nearest pixel.
        np.testing.assert_allclose(spelt, expected[:, :2], atol=2.5 + names.count("imgaug"))
        assert np.abs(spelt - expected[:, :2]).mean() < 1
        np.testing.assert_allclose(after.project(after.lifted.points), after.lifted.pixels[:, :3], atol=0.02)


def test_a_step_cannot_move_one_camera_and_forget_the_others():
    no_boxes = np.zeros((0, 7), np.float32), np.zeros(0, str)
    one = Scene("a", np.zeros((0, 4), np.float32), *no_boxes, None, np.eye(3, 4))
    assert one.replace(image_from_lidar=2 * np.eye(3, 4)).cameras[0].image_from_lidar[0, 0] == 2
    assert one.replace(image_from_lidar=None).cameras == ()
    two = one.replace(cameras=(camera_towards(0), camera_towards(1)))
    assert two.image_from_lidar is two.cameras[0].image_from_lidar
    with pytest.raises(ValueError, match=r"Camera\.moved"):
        two.replace(image_from_lidar=np.eye(3, 4))


@pytest.mark.parametrize(
    "arguments",
    [
        (np.eye(3),),
        (np.full((3, 4), np.nan),),
        (np.eye(4), np.zeros((3, 8, 8))),
        (np.eye(4), np.zeros((8, 8), np.uint8)),
    ],
)
def test_a_wrong_matrix_or_image_is_refused(arguments):
    with pytest.raises(DataError, match="fix: give"):
        Camera(*arguments)


def test_the_real_frames_points_land_on_their_stored_pixels(shared, tmp_path):
    root = shutil.copytree(shared / "data" / "nuscenes_cameras", tmp_path / "nuscenes")
    settings = {"DATA_CONFIG__VERSION": "v1.0-mini", "DATA_CONFIG__CAMERA_CONFIG": "{USE_CAMERA: true}"}
    scene = drives_experiment(root, **settings).source(training=True).load(0)
    records = json.loads((root / "frame.json").read_text())["cameras"]
    assert [camera.name for camera in scene.cameras] == list(records)
    key_scan = scene.points[: (root / json.loads((root / "frame.json").read_text())["scan"]).stat().st_size // 20]
    for camera, record in zip(scene.cameras, records.values(), strict=True):
        pixels, stored = camera.project(key_scan), np.array(record["projected"])
        np.testing.assert_allclose(pixels[stored[:, 0].astype(int)], stored[:, 1:], atol=5e-3)
        assert (inside_image(pixels, 1600, 900) & (pixels[:, 2] > 1)).sum() == record["points_in_image"]
        assert read_image(camera.image).shape == (900, 1600, 3)


def pose_matrix(row):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(np.roll(row["rotation"], -1)).as_matrix()
    matrix[:3, 3] = row["translation"]
    return matrix


def test_a_nuscenes_camera_goes_through_its_own_ego_pose(drives, tmp_path):
    root = shutil.copytree(drives, tmp_path / "drives", ignore=shutil.ignore_patterns("pcdet_prepared"))
    source = drives_experiment(root).source(training=True)
    with pytest.raises(DataError, match="no sample has a camera"):
        drives_experiment(root, DATA_CONFIG__CAMERA_CONFIG="{USE_CAMERA: true}").source(training=True)

    intrinsics = [[500, 0, 320], [0, 500, 200], [0, 0, 1]]
    mount = {"token": "m", "sensor_token": "s", "camera_intrinsic": intrinsics}
    mount |= {"rotation": [0.5, -0.5, 0.5, -0.5], "translation": [1.5, 0, 1.4]}
    pose = {"token": "p", "rotation": [0.8, 0, 0, 0.6], "translation": [3, -2, 0]}
    reading = {"token": "r", "sample_token": source.frame_ids[1], "is_key_frame": True, "filename": "samples/a.jpg"}
    reading |= {"calibrated_sensor_token": "m", "ego_pose_token": "p"}
    rows = {"sensor": {"token": "s", "channel": "CAM_BACK"}, "calibrated_sensor": mount, "ego_pose": pose}
    for name, row in (rows | {"sample_data": reading}).items():
        [path] = root.rglob(f"{name}.json")
        path.write_text(json.dumps([*json.loads(path.read_text()), row]))

    source = drives_experiment(root, DATA_CONFIG__CAMERA_CONFIG="{USE_CAMERA: true}").source(training=True)
    [camera], [absent] = source.cameras(1), source.cameras(0)
    camera_from_lidar = np.linalg.inv(pose_matrix(pose) @ pose_matrix(mount)) @ source.pose(1)
    np.testing.assert_allclose(camera.image_from_lidar, intrinsics @ camera_from_lidar[:3], atol=1e-6)
    assert (camera.name, camera.image.name, absent.image) == ("CAM_BACK", "a.jpg", None)

    lidar_from_camera = np.linalg.inv(camera_from_lidar)
    record = {"sensor2lidar_rotation": lidar_from_camera[:3, :3], "sensor2lidar_translation": lidar_from_camera[:3, 3]}
    record |= {"camera_intrinsics": np.array(intrinsics), "data_path": "samples/a.jpg"}
    sample = {"token": "t", "lidar_path": "samples/a.bin", "sweeps": [], "cams": {"CAM_BACK": record}}
    sample |= {"ref_from_car": np.eye(4), "car_from_global": np.eye(4)}
    (root / "v1.0-trainval" / "infos.pkl").write_bytes(pickle.dumps([sample]))
    keys = {"INFO_PATH": "{train: [infos.pkl]}", "MAX_SWEEPS": 1, "CAMERA_CONFIG": "{USE_CAMERA: true}"}
    source = drives_experiment(root, **{f"DATA_CONFIG__{key}": value for key, value in keys.items()}).source(True)
    np.testing.assert_allclose(source.cameras(0)[0].image_from_lidar, camera.image_from_lidar, atol=1e-6)


def test_kittis_camera_has_an_image_only_with_a_camera_config(scenes):
    [bare] = tiny_experiment(scenes).source(True).load(0).cameras
    experiment = tiny_experiment(scenes, DATA_CONFIG__CAMERA_CONFIG="{USE_CAMERA: true}")
    [camera] = experiment.source(True).load(0).cameras
    assert (bare.image, camera.image) == (None, scenes / "training" / "image_2" / "000000.png")
    np.testing.assert_allclose(camera.project(np.array([[10.27, -1, -0.08]])), [[620 + 72, 175, 10]])


def test_own_cameras_follow_the_scans_unit_tilt_and_origin(coloured_cars):
    plain = tiny_experiment(coloured_cars, BEVFUSION).source(True).load(0)
    scans = "{SCALE: 0.5, ROTATION: [0.1, -0.2, 0.3], ORIGIN: [3, -1, 2]}"
    placed = tiny_experiment(coloured_cars, BEVFUSION, DATA_CONFIG__SCANS=scans).source(True).load(0)
    for before, after in zip(plain.cameras, placed.cameras, strict=True):
        pixels = before.project(plain.points)
        seen = inside_image(pixels, 160, 64)
        np.testing.assert_allclose(after.project(placed.points)[seen], pixels[seen] * [1, 1, 0.5], atol=1e-2)


def test_the_simulators_images_show_each_car_in_its_class_colour(coloured_cars):
    source, verdicts = tiny_experiment(coloured_cars, BEVFUSION).source(True), []
    for scene in map(source.load, range(len(source))):
        for camera in scene.cameras:
            for name, inside in zip(scene.names, box_masks(scene.points, scene.boxes), strict=True):
                pixels = camera.project(scene.points[inside & (scene.points[:, 2] > -1.3)])
                columns, rows = pixels[inside_image(pixels, 160, 64), :2].astype(int).T
                red, _, blue = read_image(camera.image)[rows, columns].T
                verdicts += ((red > blue) == (name == "red_car")).tolist()
    assert len(verdicts) > 1000
    assert np.mean(verdicts) > 0.9
