"""What `pcdet init` writes, with `pcdet check` as its judge."""

import shutil

import numpy as np
import pytest

from harness.init_and_check import init, problems
from harness.mistakes import MISTAKES
from harness.runs import pcdet
from pcdet.config import load_config
from pcdet.io.labels.boxes import Labels
from pcdet.io.labels.text import format_text_labels, read_text_labels

AWKWARD_NAME = "No: 1 é"


def moved_copy(data, root, scale, shift, columns=4):
    """`shift` takes a frame's number. The longest cars get a class of their own."""
    shutil.copytree(data, root)
    for number, scan_file in enumerate(sorted(root.glob("points/*.npy"))):
        points = np.load(scan_file).astype(float)
        points[:, :3] = scale * points[:, :3] + shift(number)
        np.save(scan_file, points[:, :columns])

        label_file = root / "labels" / f"{scan_file.stem}.txt"
        boxes, names = read_text_labels(label_file)
        boxes[:, :3] = scale * boxes[:, :3] + shift(number)
        boxes[:, 3:6] *= scale
        names = np.where(boxes[:, 3] > 4 * scale, AWKWARD_NAME, names)
        label_file.write_text(format_text_labels(Labels(boxes, names)), encoding="utf-8")
    return root


@pytest.mark.parametrize(
    "flags", ["--head anchor --encoder pillars", "--size base", "--size base --head anchor --encoder pillars", ""]
)
def test_what_init_writes_raises_no_alarm(own_data, tmp_path, flags):
    config_file = init(own_data, tmp_path, *flags.split())
    assert problems(tmp_path, "--cfg", config_file) == []


@pytest.mark.parametrize("kind", ["degrees", "clockwise", "swap_length_width", "z_at_bottom"])
def test_init_finds_the_labels_convention(own_data, tmp_path, kind):
    root = shutil.copytree(own_data, tmp_path / "planted")
    MISTAKES[kind](root, config=None)
    config_file = init(root, tmp_path)
    label_keys = load_config(config_file).DATA_CONFIG.LABELS
    assert label_keys == {kind.upper(): True}
    assert problems(tmp_path, "--cfg", config_file) == []


@pytest.mark.parametrize(
    ("scale", "shift", "origin"),
    [
        (0.15, lambda _: 0, [0, 0]),
        (9, lambda _: 0, [0, 0]),
        (1, lambda _: np.array([5e5, 54e5, 300]), pytest.approx([5e5 + 25, 54e5], abs=15)),
        (1, lambda n: np.array([5e5 + 90 * n, 54e5, 300 + n]), "each_scan"[:2]),
    ],
    ids=["a room", "a harbour", "a surveyed site", "a surveyed road"],
)
def test_the_grid_follows_the_scene(own_data, tmp_path, scale, shift, origin):
    config_file = init(moved_copy(own_data, tmp_path / "data", scale, shift, columns=3), tmp_path)
    config = load_config(config_file)
    data = config.DATA_CONFIG
    assert data.SCANS.ORIGIN[:2] == origin
    assert data.POINT_FEATURE_ENCODING.used_feature_list == ["x", "y", "z"]
    assert data.DATA_PROCESSOR[2].VOXEL_SIZE[0] == pytest.approx(0.21 * scale, rel=0.1)
    assert sorted(config.CLASS_NAMES) == [AWKWARD_NAME, "car"]
    assert problems(tmp_path, "--cfg", config_file) == []


def test_chosen_classes_and_refusals(own_data, tmp_path):
    root = moved_copy(own_data, tmp_path / "data", 1, lambda _: 0)
    config_file = init(root, tmp_path, "--classes", "CAR")
    assert problems(tmp_path, "--cfg", config_file) == []
    label_keys = load_config(config_file).DATA_CONFIG.LABELS
    assert label_keys == {"IGNORE": [AWKWARD_NAME]}

    shutil.rmtree(root / "labels")
    refusals = [
        (root, config_file, "the file exists"),
        (root, tmp_path / "b.yaml", "but no labels"),
        (root / "a", tmp_path / "b.yaml", "no such folder"),
    ]
    for data, out, message in refusals:
        result = pcdet("init", data, "--out", out)
        assert result.status == 1
        assert message in result.output


@pytest.mark.parametrize("name", ["labelling_tools/sustechpoints", "labelling_tools/supervisely_episode", "kitti"])
def test_real_projects_raise_no_alarm(shared, tmp_path, name):
    config_file = init(shared / "data" / name, tmp_path)
    assert problems(tmp_path, "--cfg", config_file) == []
    assert load_config(config_file).DATA_CONFIG.get("LABELS", {}).keys() <= {"IGNORE"}
