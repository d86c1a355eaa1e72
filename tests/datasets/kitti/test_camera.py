import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from harness.geometry import random_boxes
from pcdet.datasets.kitti.camera import KittiCamera, read_camera
from pcdet.errors import DataError

CALIBRATION = """P2: 100 0 50 0 0 100 25 0 0 0 1 0
R0_rect: 1 0 0 0 1 0 0 0 1
Tr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 -1
"""
CAMERA = KittiCamera(
    np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, -1], [0, 0, 0, 1.0]]),
    np.array([[100, 0, 50, 0], [0, 100, 25, 0], [0, 0, 1, 0.0]]),
    np.array([100, 50]),
)


@pytest.mark.parametrize(
    "text",
    [
        CALIBRATION,
        CALIBRATION.replace(": ", ":"),
        CALIBRATION.replace(":", " :"),
        CALIBRATION.replace("R0_rect:", "R_rect"),
        CALIBRATION * 2,
        CALIBRATION.replace("P2", "P0"),
        CALIBRATION.replace("P2", "P0").replace("cam:", "cam_0:") + f"P2: {'1 ' * 12}\nTr_velo_to_cam_2: {'1 ' * 12}",
        CALIBRATION.replace("0 0 -1\n", "0 0 -1 0 0 0 1\n"),
    ],
)
def test_calibration_spellings(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    np.testing.assert_equal(vars(read_camera(tmp_path / "a.txt", (100, 50))), vars(CAMERA))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("P2", "P3", "lacks P2"),
        (" 0 0 1\n", " 0 0\n", ":2: R0_rect has 8 values"),
        ("rect: 1", "rect: 0", "rigid"),
        ("R0_rect", f"P2: {'1 ' * 12}\nR0_rect", "twice, with different values"),
    ],
)
def test_bad_calibration(tmp_path, old, new, message):
    (tmp_path / "a.txt").write_text(CALIBRATION.replace(old, new))
    with pytest.raises(DataError, match=message):
        read_camera(tmp_path / "a.txt", (100, 50))


def test_field_of_view():
    points = np.array([[11, 4.9, 0], [11, 5.1, 0], [11, 0, -2.4], [11, 0, 2.6], [-9, 0, 0], [1, 0, 0]], np.float32)
    assert CAMERA.sees(points).tolist() == [True, False, True, False, False, False]


def test_a_box_by_hand():
    objects = CAMERA.objects(np.array([[13, 0, 0, 4, 2, 1, 0]]), np.array(["Car"]), np.array([0.5]))
    np.testing.assert_allclose(
        objects.values, [[-1, -1, -math.pi / 2, 40, 20, 60, 30, 1, 2, 4, 0, 0.5, 12, -math.pi / 2, 0.5]]
    )


def turned_camera(yaw, pitch=0):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("ZY", [yaw, pitch]).as_matrix().T
    return dataclasses.replace(CAMERA, camera_from_lidar=CAMERA.camera_from_lidar @ turn)


@pytest.mark.parametrize(("yaw", "heading"), [(0.005, 0), (0.05, 0.05), (-2, -2)])
def test_a_heading_follows_the_camera_unless_that_is_as_straight_as_kittis(yaw, heading):
    looking_away = CAMERA.objects(np.array([[13, 0, 0, 4, 2, 1, 0]]), np.array(["Car"]), np.ones(1))
    assert turned_camera(yaw).lidar_boxes(looking_away)[0, 6] == pytest.approx(heading, abs=1e-6)


@given(st.integers(0, 2**31), st.floats(-3.1, 3.1), st.floats(-1, 1))
def test_boxes_survive_the_camera_frame(seed, yaw, pitch):
    camera = turned_camera(yaw, pitch)
    boxes = random_boxes(np.random.default_rng(seed), 5, spread=30)
    objects = camera.objects(boxes, np.full(5, "Car"), np.ones(5))
    back = camera.lidar_boxes(objects)
    np.testing.assert_allclose(back[:, :6], boxes[:, :6], atol=1e-5)
    np.testing.assert_allclose(np.cos(back[:, 6] - boxes[:, 6]), 1, atol=1e-6)
    assert (objects.bbox[:, :2] <= objects.bbox[:, 2:]).all()
