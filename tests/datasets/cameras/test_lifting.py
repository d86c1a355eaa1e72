"""MSMDFusion's points: from a COCO file, and from the released files."""

import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_masks

from harness.runs import MSMDFUSION, tiny_experiment
from pcdet.datasets.cameras.detections import DetectionIndex
from pcdet.datasets.cameras.lifting import lift
from pcdet.datasets.cameras.settings import VirtualPointSettings
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.datasets.nuscenes.point_files import Sweep, point_file, with_released_points
from pcdet.errors import DataError
from pcdet.io.coco import decode_mask, encode_mask
from pcdet.models.batch_parts import select_frames
from pcdet.structures import Camera, Detection2D

MATRIX = np.array([[20.0, -30, 0, 0], [15, 0, -30, 0], [1, 0, 0, 0]])  # along x, for an image of 40 x 30
IMAGE = np.zeros((30, 40, 3), np.uint8)


@given(st.integers(1, 90), st.integers(1, 90), st.floats(0, 1), st.integers(0, 99))
def test_run_length_masks_read_as_pycocotools_writes_them(width, height, share, seed):
    mask = (np.random.default_rng(seed).random(width * height // 40 + 1) < share).repeat(40)[: width * height]
    mask = mask.reshape(width, height).T
    packed = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    assert np.array_equal(decode_mask(packed | {"counts": packed["counts"].decode()}, width, height), mask)
    assert np.array_equal(decode_mask(encode_mask(mask), width, height), mask)
    assert coco_masks.frPyObjects(encode_mask(mask), height, width) == packed


def test_polygons_fill_about_what_pycocotools_fills():
    polygons = [[10, 10, 150, 30, 90, 110], [160, 80, 190, 80, 190, 115, 160, 115]]
    ours = decode_mask(polygons, 200, 120)
    theirs = coco_masks.decode(coco_masks.merge(coco_masks.frPyObjects(polygons, 120, 200))) > 0
    assert (ours & theirs).sum() / (ours | theirs).sum() > 0.95


@given(st.integers(0, 99), st.integers(1, 7))
def test_each_seed_takes_the_depths_of_the_nearest_points_in_its_mask(seed, depths):
    rng = np.random.default_rng(seed)
    masks = rng.random((2, 30, 40)) < 0.3
    detections = [Detection2D(name, 0.75, (0, 0, 1, 1), mask) for name, mask in zip("ba", masks, strict=True)]
    xyz = rng.uniform([-3, -4, -3], [9, 4, 3], (150, 3))
    camera = Camera(MATRIX, IMAGE, detections=detections)
    points, pixels, _ = lift(camera, np.tile(xyz, (2, 1)), "ab", VirtualPointSettings(SEEDS=9, DEPTHS=depths), rng)
    np.testing.assert_allclose(camera.project(points), pixels[:, :3], atol=1e-3)

    held = {0: [], 1: []}
    for x, y, z in xyz:
        u, v = 20 - 30 * y / x, 15 - 30 * z / x
        if x > 0 and 0 <= u < 40 and 0 <= v < 30 and masks[:, int(v), int(u)].any():
            held[masks[:, int(v), int(u)].argmax()].append((int(u), int(v), x))
    for number, label in enumerate([[0, 1, 0.75, 0], [1, 0, 0.75, 0]]):
        own = pixels[(points[:, 3:] == label).all(1)]
        np.testing.assert_allclose(own[own[:, 3] == 1, 2], [depth for *_, depth in held[number]], rtol=1e-6)
        seeds = own[own[:, 3] == 0].reshape(9, -1, 4)
        assert len({tuple(rows[0, :2]) for rows in seeds}) == 9
        for rows in seeds:
            u, v = rows[0, :2].astype(int)
            assert masks[number, v, u]
            nearest = sorted(held[number], key=lambda own: (own[0] - u) ** 2 + (own[1] - v) ** 2)[:depths]
            np.testing.assert_allclose(rows[:, 2], [depth for *_, depth in nearest], rtol=1e-6)


def test_without_masks_a_point_goes_to_the_smallest_box_whose_middle_holds_it():
    detections = [Detection2D("large", 1, (0, 0, 40, 30)), Detection2D("small", 1, (15, 10, 25, 20))]
    camera = Camera(MATRIX, IMAGE, detections=detections)
    xyz = camera.unproject(np.array([[20.5, 15.5, 4], [15.5, 10.5, 5], [1.5, 1.5, 6]]))
    points, pixels, _ = lift(camera, xyz, ["large", "small"], VirtualPointSettings(), np.random.default_rng(0))
    real = pixels[:, 3] == 1
    assert np.column_stack([pixels[real, 2], points[real, 3:5]]).tolist() == [[4, 0, 1], [5, 1, 0]]


def coco(names=("camera/left/1.png",), **changes):
    record = {"image_id": 0, "category_id": 7, "bbox": [1, 2, 10, 20], "score": 0.5} | changes
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    return {
        "images": images,
        "categories": [{"id": 7, "name": "Car"}, {"id": 8, "name": "person"}],
        "annotations": [record],
    }


def index_of(root, content, **keys):
    (root / "found.json").write_text(json.dumps(content))
    return DetectionIndex(root, VirtualPointSettings(DETECTIONS_2D="found.json", **keys), False, ["car", "pedestrian"])


@pytest.mark.parametrize(
    "name",
    [
        "camera/left/1.png",
        "left/1.png",
        "1.png",
        "./camera/left/1.png",
        "D:\\data\\camera\\left\\1.png",
        "/far/camera/left/1.png",
    ],
)
def test_an_image_is_found_however_its_path_begins(tmp_path, name):
    index = index_of(tmp_path, coco([name, "camera/right/2.png", "camera/left/11.png"]))
    assert index.in_image(tmp_path / "camera/left/1.png", 40, 30) == [Detection2D("car", 0.5, (1, 2, 11, 22))]
    assert index.row_of(tmp_path / "camera/left/2.png") is None


def test_names_that_fit_two_images_or_none_are_refused(tmp_path):
    index = index_of(tmp_path, coco(["1.png"]))
    with pytest.raises(DataError, match="fits both"):
        index.check_images([tmp_path / "left/1.png", tmp_path / "right/1.png"])
    with pytest.raises(DataError, match="lists none"):
        index.check_images([tmp_path / "left/2.png"])


def test_a_bare_list_of_results_takes_its_names_from_another_file(tmp_path):
    content = coco(category_id=8)
    with pytest.raises(DataError, match="IMAGE_LIST"):
        index_of(tmp_path, content["annotations"])
    (tmp_path / "list.json").write_text(json.dumps(content | {"annotations": []}))
    with pytest.raises(DataError, match=r"(?s)person \(1\).*RENAME"):
        index_of(tmp_path, content["annotations"], IMAGE_LIST="list.json")
    index = index_of(tmp_path, content["annotations"], IMAGE_LIST="list.json", RENAME={"Person": "pedestrian"})
    assert [found.name for found in index.in_image(tmp_path / "camera/left/1.png", 40, 30)] == ["pedestrian"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_id": 3}, "image_id 3"),
        ({"score": 85}, "from 0 to 1"),
        ({"bbox": [0.1, 0.2, 0.3, 0.3]}, "not pixels"),
        ({"bbox": [1, 2, 3]}, "COCO"),
        ({"segmentation": {"size": [30, 40], "counts": [5, 10**12]}}, "does not cover"),
        ({"segmentation": {"size": [30, 40], "counts": "o" * 99}}, "damaged"),
        ({"segmentation": [[0, 0, 1e30, 0, 5, 5]]}, "far outside"),
    ],
)
def test_a_malformed_file_is_named(tmp_path, changes, message):
    with pytest.raises(DataError, match=message) as caught:
        index_of(tmp_path, coco(**changes)).in_image(tmp_path / "camera/left/1.png", 40, 30)
    assert caught.value.path == tmp_path / "found.json"


def test_labels_serve_in_training_but_never_in_an_evaluation_of_real_frames(camera_data, caplog):
    (camera_data / "SIMULATED.txt").unlink()
    tiny_experiment(camera_data, MSMDFUSION).samples(training=True)
    assert "they are labels" in caplog.text
    with pytest.raises(DataError, match="they are labels"):
        tiny_experiment(camera_data, MSMDFUSION).samples(training=False)

    content = json.loads((camera_data / "masks_2d.json").read_text())
    content["annotations"] = [record | {"score": 0.5} for record in content["annotations"]]
    (camera_data / "found.json").write_text(json.dumps(content))
    files = {"DATA_CONFIG__VIRTUAL_POINTS": "{DETECTIONS_2D: {train: masks_2d.json, test: found.json}}"}
    batch = tiny_experiment(camera_data, MSMDFUSION, **files).samples(training=False).load(Request(0, range(2))).batch
    assert batch["lifted_points"][:, 6].unique().tolist() == [0.5]
    second = select_frames(batch, [1])
    assert second["lifted_pixels"][:, 1:].equal(batch["lifted_pixels"][batch["lifted_points"][:, 0] == 1, 1:])


def test_some_training_frames_can_go_without_lifted_points(coloured_cars):
    samples = tiny_experiment(coloured_cars, MSMDFUSION, DATA_CONFIG__VIRTUAL_POINTS__FRAME_DROPOUT=0.5).samples(True)
    assert 1 < len(samples.load(Request(0, range(12))).batch["lifted_points"][:, 0].unique()) < 11


def write_point_file(scan, labels_with_pixels):
    """Camera n, in the files' order, has one virtual point at x = n and one real one at x = 10 + n."""
    label = [0, 1, *[0] * 8, 0.5]
    content = {}
    for kind, first in {"virtual": 0, "real": 10}.items():
        content[f"{kind}_points"] = [np.array([[first + n, 0, 0, *label * (not labels_with_pixels)]]) for n in range(6)]
        content[f"{kind}_pixel_indices"] = [np.array([[100, 200, 7, *label * labels_with_pixels]]) for _ in range(6)]
    point_file(scan).parent.mkdir(parents=True, exist_ok=True)
    np.save(point_file(scan), content)


@pytest.mark.parametrize("labels_with_pixels", [False, True])
def test_the_released_files_are_merged_over_the_sweeps(tmp_path, labels_with_pixels):
    scans = [
        tmp_path / "samples/LIDAR_TOP/a.bin",
        tmp_path / "sweeps/LIDAR_TOP/b.bin",
        tmp_path / "sweeps/LIDAR_TOP/c.bin",
    ]
    for scan in scans[:2]:
        write_point_file(scan, labels_with_pixels)
    shifted = np.column_stack([np.eye(3), [0, 3, 0]])
    sweeps = [Sweep(scans[0], np.eye(3, 4), 0), *[Sweep(scans[1], shifted, 0.25)] * 2, Sweep(scans[2], shifted, 0.5)]
    [front] = with_released_points([Camera(MATRIX, name="CAM_FRONT")], sweeps)
    assert front.lifted.points[:, [0, 1, 4, 13, 14]].tolist() == [
        [1, 0, 1, 0.5, 0],
        [11, 0, 1, 0.5, 0],
        [1, 3, 1, 0.5, 0.25],
        [11, 3, 1, 0.5, 0.25],
    ]
    assert front.lifted.pixels[:2].tolist() == [[100, 200, 7, 0], [100, 200, 7, 1]]


def test_a_point_file_runs_no_code(tmp_path):
    class Making:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    scan = tmp_path / "samples/LIDAR_TOP/a.bin"
    point_file(scan).parent.mkdir(parents=True)
    np.save(point_file(scan), {"virtual_points": Making()})
    with pytest.raises(DataError, match="mkdir"):
        with_released_points([], [Sweep(scan, np.eye(3, 4), 0)])
    assert not (tmp_path / "made").exists()
