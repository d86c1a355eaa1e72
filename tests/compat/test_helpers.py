import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.geometry import iou, random_boxes
from pcdet.datasets.kitti.camera import read_camera
from pcdet.io.kitti_labels import read_objects
from pcdet.ops.iou3d_nms import iou3d_nms_utils as overlaps
from pcdet.ops.roiaware_pool3d import roiaware_pool3d_utils as pooling
from pcdet.utils import box_utils, calibration_kitti, common_utils, object3d_kitti

BOX = np.array([[10, 0, 1, 4, 2, 1, math.pi / 2]], np.float32)


def test_corners_come_in_openpcdets_order():
    bottom = [[9, 2], [11, 2], [11, -2], [9, -2]]
    np.testing.assert_allclose(
        box_utils.boxes_to_corners_3d(BOX)[0], [[*xy, z] for z in (0.5, 1.5) for xy in bottom], atol=1e-6
    )


def test_points_and_boxes():
    points = np.array([[10, 1.9, 1, 7], [11.005, 0, 1, 8], [12, 0, 1, 9]], np.float32)
    assert pooling.points_in_boxes_cpu(points[:, :3], BOX).tolist() == [[1, 1, 0]]
    boxes = torch.cat([torch.zeros(1, 7), torch.from_numpy(BOX), box_utils.enlarge_box3d(BOX, (0, 1, 0))])
    assert pooling.points_in_boxes_gpu(torch.from_numpy(points[None, :, :3]), boxes[None]).tolist() == [[1, 2, -1]]
    assert box_utils.remove_points_in_boxes3d(points, BOX)[:, 3].tolist() == [9]
    assert common_utils.mask_points_by_range(points, [10, 0, 5, 11, 2, 6]).tolist() == [True, False, False]
    turned = common_utils.rotate_points_along_z(points[None], np.array([math.pi / 2]))
    assert turned[0, 2].tolist() == pytest.approx([0, 12, 1, 9], abs=1e-5)
    centres = common_utils.get_voxel_centers(torch.tensor([[1, 2, 3]]), 2, [0.5, 0.5, 1], [0, -4, -2, 9, 9, 9])
    assert (centres.tolist(), common_utils.limit_period(np.array([2.0]))[0]) == ([[3.5, -1.5, 1]], 2 - math.pi)


@given(st.integers(0, 2**31))
def test_overlaps_and_suppression(seed):
    boxes = random_boxes(np.random.default_rng(seed), 6)
    tensor, expected = torch.from_numpy(boxes), np.array([[iou(a, b) for b in boxes] for a in boxes])
    np.testing.assert_allclose(overlaps.boxes_bev_iou_cpu(boxes, boxes), expected, atol=1e-6)
    np.testing.assert_allclose(overlaps.boxes_iou_bev(tensor, tensor), expected, atol=1e-6)
    pairs = overlaps.boxes_iou3d_gpu(tensor, tensor.flip(0)).diagonal()[:, None]
    torch.testing.assert_close(overlaps.boxes_aligned_iou3d_gpu(tensor, tensor.flip(0)), pairs)
    kept, second = overlaps.nms_gpu(tensor, -torch.arange(6.0), 0.1, pre_maxsize=2, NMS_TYPE="nms_gpu")
    assert (kept.tolist(), second) == ([0] if expected[0, 1] > 0.1 else [0, 1], None)


def test_upright_suppression_ignores_headings():
    crossed = torch.tensor([[0, 0, 0, 4, 1, 1, 0], [0, 0, 0, 4, 1, 1, math.pi / 2]])
    assert [len(nms(crossed, torch.ones(2), 0.5)[0]) for nms in (overlaps.nms_gpu, overlaps.nms_normal_gpu)] == [2, 1]


def test_kittis_camera_and_objects(scenes):
    files = [scenes / "training" / kind / "000000.txt" for kind in ("calib", "label_2")]
    calib, objects = calibration_kitti.Calibration(files[0]), object3d_kitti.get_objects_from_label(files[1])
    stored = np.array([[*own.loc, own.l, own.h, own.w, own.ry] for own in objects])
    boxes = box_utils.boxes3d_kitti_camera_to_lidar(stored, calib)
    np.testing.assert_allclose(boxes, read_camera(files[0], (0, 0)).lidar_boxes(read_objects(files[1])), atol=1e-4)
    np.testing.assert_allclose(box_utils.boxes3d_lidar_to_kitti_camera(boxes, calib), stored, atol=1e-4)
    outlines = box_utils.boxes3d_kitti_camera_to_imageboxes(stored, calib, image_shape=(375, 1242))
    np.testing.assert_allclose(outlines, [own.box2d for own in objects], atol=0.1)
    pixels, depths = calib.lidar_to_img(boxes[:, :3])
    np.testing.assert_allclose(calib.rect_to_lidar(calib.img_to_rect(*pixels.T, depths)), boxes[:, :3], atol=1e-3)
    corners = calib.rect_to_lidar(objects[0].generate_corners3d())
    np.testing.assert_allclose(np.sort(corners, 0), np.sort(box_utils.boxes_to_corners_3d(boxes)[0], 0), atol=1e-3)
    assert (objects[0].cls_id, objects[0].to_kitti_format()) == (1, files[1].read_text().splitlines()[0])
