"""What `pcdet init` works out from the files, what it asks, and what `pcdet check` sees if a config lacks that."""

import json
import math
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from harness import label_tools
from harness.init_and_check import init, problems
from harness.label_tools import AMBIGUOUS, EVIDENT, assert_same_boxes, export, parked_cars, points_around, save_scan
from harness.runs import pcdet
from pcdet.config import load_config
from pcdet.datasets.label_formats.base import LABEL_FORMATS
from pcdet.experiment import Experiment


def cars(frames=4):
    rng = np.random.default_rng(1)
    return [parked_cars(rng) for _ in range(frames)]


def source_of(config_file):
    return Experiment(load_config(config_file), config_file).source(training=True)


def first_boxes(config_file):
    """Those of the first frame, with the origin added back."""
    source = source_of(config_file)
    return source.labels(0)[0] + np.pad(source.origin(0), (0, 4))


def text_project(root, frames, stored_boxes=np.array, stored_points=np.array, name="Car"):
    """Its files hold what the two functions make of the true boxes and points."""
    rng = np.random.default_rng(0)
    for number, boxes in enumerate(frames):
        save_scan(root / f"points/{number}.pcd", stored_points(points_around(boxes, rng)))
        lines = [label_tools.line(*box, name) for box in stored_boxes(boxes)]
        label_tools.save(root / f"labels/{number}.txt", "".join(lines))
    return root


def refusal(root, tmp_path):
    result = pcdet("init", root, "--out", tmp_path / "my.yaml")
    assert result.status == 1
    return result.output


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_the_points_decide_between_formats(tmp_path, name):
    config_file = init(export(AMBIGUOUS[name], tmp_path / "data", cars()), tmp_path)
    assert {"FORMAT": name} == load_config(config_file).DATA_CONFIG.LABELS
    assert_same_boxes(first_boxes(config_file), cars()[0])
    assert problems(tmp_path, "--cfg", config_file) == []


def test_init_asks_where_the_points_do_not_decide(tmp_path):
    frames = cars()
    for boxes in frames:
        boxes[:, 3:5] = 1.0, 0.98
    root = export(AMBIGUOUS["cvat_tracklets"], tmp_path / "data", frames)
    assert "the points do not decide" in refusal(root, tmp_path)
    assert_same_boxes(first_boxes(init(root, tmp_path, "--label_format", "cvat_tracklets")), frames[0])


def test_init_asks_which_folder_of_labels(tmp_path):
    root = text_project(tmp_path / "data", cars())
    shutil.copytree(root / "labels", root / "labels_old")
    (root / "labels/0.txt").write_text("")
    assert "name one with --label_folder" in refusal(root, tmp_path)
    assert_same_boxes(first_boxes(init(root, tmp_path, "--label_folder", "labels_old")), cars()[0])


def test_info_files_give_the_split(tmp_path):
    config_file = init(export(EVIDENT["mmdet3d"], tmp_path / "data", cars(10)), tmp_path)
    assert len(source_of(config_file)) == 9


def test_without_images_nothing_is_cropped(tmp_path):
    source = source_of(init(export(EVIDENT["kitti from Waymo"], tmp_path / "data", cars()), tmp_path))
    assert len(source.load(0).points) == len(source.points(0))
    assert len(source.labels(0)[0]) == 3


def test_a_plugins_format_is_found(tmp_path):
    plugin = tmp_path / "semicolon_format.py"
    plugin.write_text(
        "from pcdet.datasets import Label, LabelFormat, register_label_format\n"
        "@register_label_format('mine')\n"
        "class Mine(LabelFormat):\n"
        "    suffixes = ('.boxes',)\n"
        "    def recognises(self, file): return True\n"
        "    def read(self, file): return [Label('car', box, row) for row, box in enumerate(file.json)]\n"
    )
    root = text_project(tmp_path / "data", cars())
    for number, boxes in enumerate(cars()):
        (root / f"labels/{number}.txt").rename(root / f"labels/{number}.boxes").write_text(json.dumps(boxes.tolist()))
    try:
        config_file = init(root, tmp_path, "--plugin", plugin)
        assert_same_boxes(first_boxes(config_file), cars()[0])
        assert source_of(config_file).track_ids(1).tolist() == ["0", "1", "2"]
    finally:
        LABEL_FORMATS.classes.pop("mine", None)


@pytest.mark.parametrize(("scan_units", "label_units"), [(1000, 1000), (100, 100), (1000, 1), (1, 1000)])
def test_units_are_found(tmp_path, scan_units, label_units):
    factors = [label_units] * 6 + [1]
    root = text_project(tmp_path / "data", cars(), lambda boxes: boxes * factors, lambda points: points * scan_units)
    config_file = init(root, tmp_path)
    assert_same_boxes(first_boxes(config_file), cars()[0])
    assert problems(tmp_path, "--cfg", config_file) == []
    if label_units > 1:
        assert "units" in problems(tmp_path, "--cfg", config_file, "--set", "DATA_CONFIG.LABELS.SCALE", 1)


def test_init_asks_for_a_unit_that_the_sizes_leave_open(tmp_path):
    factors = [100] * 6 + [1]
    root = text_project(tmp_path / "data", cars(), lambda boxes: boxes * factors, lambda xyz: xyz * 100, name="crate")
    assert "give --unit" in refusal(root, tmp_path)
    assert_same_boxes(first_boxes(init(root, tmp_path, "--unit", "cm")), cars()[0])


@pytest.mark.parametrize("angles", [(0, 0.15, 0), (-0.3, 0.6, 0)])
def test_a_tilted_sensor_is_levelled(tmp_path, angles):
    to_sensor = Rotation.from_euler("xyz", angles).inv()

    def tilted(boxes):
        directions = to_sensor.apply(np.column_stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6]), 0 * boxes[:, 6]]))
        headings = np.arctan2(directions[:, 1], directions[:, 0])
        return np.column_stack([to_sensor.apply(boxes[:, :3]), boxes[:, 3:6], headings])

    config_file = init(text_project(tmp_path / "data", cars(), tilted, to_sensor.apply), tmp_path)
    assert list(load_config(config_file).DATA_CONFIG.SCANS.ROTATION) == pytest.approx(angles, abs=2e-3)
    assert_same_boxes(first_boxes(config_file), cars()[0], tolerance=0.03)
    source = source_of(config_file)
    assert np.abs(source.points(0)[:1500, 2]).max() < 0.05
    assert_same_boxes(source.in_stored_coordinates(0, source.labels(0)[0]), tilted(cars()[0]))
    assert problems(tmp_path, "--cfg", config_file) == []
    unlevelled = "--set", "DATA_CONFIG.SCANS.ROTATION", "[0, 0, 0]"
    assert "tilted_ground" in problems(tmp_path, "--cfg", config_file, *unlevelled)


def test_a_slope_that_nothing_stands_on_is_no_tilt(tmp_path):
    def with_a_ramp(points):
        points[:1500, 2] = -20 + 0.3 * points[:1500, 0]
        return points

    config_file = init(text_project(tmp_path / "data", cars(), stored_points=with_a_ramp), tmp_path)
    assert "ROTATION" not in load_config(config_file).DATA_CONFIG.SCANS


@pytest.mark.parametrize(("key", "turn"), [("FACING_Y", -math.pi / 2), ("SWAP_LENGTH_WIDTH", 0)])
@pytest.mark.parametrize("name", ["Car", "Voiture"])
def test_cars_that_are_wider_than_long(tmp_path, key, turn, name):
    def sideways(boxes):
        return boxes[:, [0, 1, 2, 4, 3, 5, 6]] + [0, 0, 0, 0, 0, 0, turn]

    config_file = init(text_project(tmp_path / "data", cars(2), sideways, name=name), tmp_path)
    assert {"FORMAT": "text", key: True} == load_config(config_file).DATA_CONFIG.LABELS
    assert_same_boxes(first_boxes(config_file), cars()[0])
    assert problems(tmp_path, "--cfg", config_file) == []
    unset = pcdet("check", "--cfg", config_file, "--output_dir", tmp_path, "--set", f"DATA_CONFIG.LABELS.{key}", False)
    assert f"set {{{key}: true}}" in unset.output


def test_boxes_that_follow_the_axes_are_never_turned(tmp_path):
    frames = cars()
    for boxes in frames:
        boxes[:, 6] = 0
    config_file = init(text_project(tmp_path / "data", frames, name="boat"), tmp_path)
    steps = {step.NAME: step for step in load_config(config_file).DATA_CONFIG.DATA_AUGMENTOR.AUG_CONFIG_LIST}
    assert "random_world_rotation" not in steps
    assert steps["random_world_flip"].ALONG_AXIS_LIST == ["x"]
    assert problems(tmp_path, "--cfg", config_file) == []
    for step in (
        "{NAME: random_world_rotation, WORLD_ROT_ANGLE: 1}",
        "{NAME: random_world_flip, ALONG_AXIS_LIST: [y]}",
    ):
        turning = "--set", "DATA_CONFIG.DATA_AUGMENTOR.AUG_CONFIG_LIST", f"[{step}]"
        assert problems(tmp_path, "--cfg", config_file, *turning) == ["axis_aligned_boxes"]


def test_each_class_is_validated_and_counted_in_all_frames(tmp_path):
    root = text_project(tmp_path / "data", cars(15))
    for path in [root / f"labels/{number}.txt" for number in range(6)]:
        path.write_text(path.read_text().replace("Car", "Van", 1))
    config_file = tmp_path / "my.yaml"
    assert "Classes: Car (39), Van (6)" in pcdet("init", root, "--out", config_file, "--size", "small").output
    assert problems(tmp_path, "--cfg", config_file) == []
    assert "unvalidated_classes" not in (tmp_path / "findings.json").read_text()
    last_frames = "--set", "DATA_CONFIG.HELD_OUT", "[[12, 14]]"
    assert problems(tmp_path, "--cfg", config_file, *last_frames) == []
    assert "no label in val, and so with no AP: Van" in (tmp_path / "findings.json").read_text()


@pytest.mark.parametrize("count", [1, 2, 3])
def test_very_few_frames_get_a_note_and_no_alarm(tmp_path, count):
    config_file = init(text_project(tmp_path / "data", cars(count)), tmp_path)
    assert problems(tmp_path, "--cfg", config_file) == []
    assert "few_frames" in (tmp_path / "findings.json").read_text()
