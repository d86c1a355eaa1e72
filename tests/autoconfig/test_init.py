"""What `pcdet init` writes, with `pcdet check` as its judge."""

import json
import os
import re
import shutil
import sys

import numpy as np
import pytest

from harness.init_and_check import init, problems
from harness.mistakes import MISTAKES
from harness.runs import ROOT, pcdet
from pcdet.config import load_config
from pcdet.console import log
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
        boxes, names, _ = read_text_labels(label_file)
        boxes[:, :3] = scale * boxes[:, :3] + shift(number)
        boxes[:, 3:6] *= scale
        names = np.where(boxes[:, 3] > 4 * scale, AWKWARD_NAME, names)
        label_file.write_text(format_text_labels(Labels(boxes, names)), encoding="utf-8")
    return root


@pytest.mark.parametrize(
    "flags",
    [
        "--head anchor --encoder pillars",
        "--size base",
        "--size base --head anchor --encoder pillars",
        "--head center",
        "",
    ],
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
    assert label_keys == {"FORMAT": "text", kind.upper(): True}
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
@pytest.mark.parametrize("head", ["center", "vote"])
def test_the_grid_follows_the_scene(own_data, tmp_path, scale, shift, origin, head):
    config_file = init(moved_copy(own_data, tmp_path / "data", scale, shift, columns=3), tmp_path, "--head", head)
    config = load_config(config_file)
    data = config.DATA_CONFIG
    assert data.SCANS.ORIGIN[:2] == origin
    assert data.POINT_FEATURE_ENCODING.used_feature_list == ["x", "y", "z"]
    assert data.DATA_PROCESSOR[2].VOXEL_SIZE[0] == pytest.approx({"center": 0.21, "vote": 0.1}[head] * scale, rel=0.1)
    assert sorted(config.CLASS_NAMES) == [AWKWARD_NAME, "car"]
    assert problems(tmp_path, "--cfg", config_file) == []


def test_the_default_is_the_recipe_of_quick_car_and_a_flag_declines_the_weights(own_data, tmp_path):
    recipe = load_config(ROOT / "cfgs/kitti_models/quick_car.yaml")
    config = load_config(init(own_data, tmp_path))
    assert config.MODEL == recipe.MODEL
    assert config.DATA_CONFIG.DATA_PROCESSOR[2].VOXEL_SIZE == recipe.DATA_CONFIG.DATA_PROCESSOR[2].VOXEL_SIZE
    assert config.OPTIMIZATION | {"NUM_EPOCHS": 0} == recipe.OPTIMIZATION | {"NUM_EPOCHS": 0}

    assert "PRETRAINED" not in load_config(init(own_data, tmp_path, "--overwrite", "--no_pretrained")).MODEL
    refusal = pcdet("init", own_data, "--out", tmp_path / "b.yaml", "--head", "vote", "--encoder", "pillars")
    assert (refusal.status, "needs voxels" in refusal.output) == (1, True)


def test_one_epoch_from_the_starter_finds_the_cars(own_data, tmp_path):
    flags = "--output_dir", tmp_path, "--epochs", 1, "--no_supervisor"
    result = pcdet("train", "--cfg", init(own_data, tmp_path), *flags)
    assert "2 of another shape: dense_head.refiner.kind" in result.output
    assert json.loads((tmp_path / "metrics.json").read_text())["car/AP_bev"] > 80


def test_chosen_classes_and_refusals(own_data, tmp_path):
    root = moved_copy(own_data, tmp_path / "data", 1, lambda _: 0)
    config_file = init(root, tmp_path, "--classes", "CAR")
    assert problems(tmp_path, "--cfg", config_file) == []
    label_keys = load_config(config_file).DATA_CONFIG.LABELS
    assert label_keys == {"FORMAT": "text", "IGNORE": [AWKWARD_NAME]}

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


@pytest.mark.parametrize(
    "name",
    ["labelling_tools/labelcloud", "labelling_tools/sustechpoints", "labelling_tools/supervisely_episode", "kitti"],
)
def test_real_projects_raise_no_alarm(shared, tmp_path, name):
    config_file = init(shared / "data" / name, tmp_path)
    assert problems(tmp_path, "--cfg", config_file) == []
    data = load_config(config_file).DATA_CONFIG
    assert data.LABELS.keys() <= {"FORMAT", "IGNORE"}
    assert data.SCANS.keys().isdisjoint({"SCALE", "ROTATION"})


def as_tables(data, root, header, scale=1):
    """The scans as CSV files that begin with an index."""
    shutil.copytree(data, root)
    for scan_file in root.glob("points/*.npy"):
        points = np.load(scan_file) * [scale, scale, scale, 1]
        table = np.column_stack([np.arange(len(points)), points])
        np.savetxt(scan_file.with_suffix(".csv"), table, "%.7g", ",", header=header, comments="")
        scan_file.unlink()
    return root


def test_init_writes_down_the_columns_that_it_worked_out_and_a_config_without_them_gets_a_warning(own_data, tmp_path):
    root = as_tables(own_data, tmp_path / "tables", ",X (mm),Y (mm),Z (mm),Intensity", scale=1000)
    config_file = init(root, tmp_path)
    assert load_config(config_file).DATA_CONFIG.SCANS.FIELDS == {"x": "X (mm)", "y": "Y (mm)", "z": "Z (mm)"}
    assert problems(tmp_path, "--cfg", config_file) == []
    assert "pcdet 0.1" not in pcdet("prepare", "--cfg", config_file).output

    config_file.write_text(re.sub(r"    FIELDS:.*\n", "", config_file.read_text()))
    assert "pcdet 0.1 could read such a file otherwise" in pcdet("prepare", "--cfg", config_file).output


def test_init_asks_for_columns_that_it_does_not_know(own_data, tmp_path):
    root = as_tables(own_data, tmp_path / "tables", "n,fwd,left,up,amp")
    refusal = pcdet("init", root, "--out", tmp_path / "my.yaml")
    assert refusal.status == 1
    assert "it has n, fwd, left, up, amp" in refusal.output
    config_file = init(root, tmp_path, "--fields", "x=fwd", "y=left", "z=4", "intensity=amp")
    assert problems(tmp_path, "--cfg", config_file) == []


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_file_names_that_are_not_utf_8_go_through_every_command(own_data, tmp_path, monkeypatch):
    monkeypatch.setattr(log, "propagate", False)  # pytest's workers cannot report a log with such a name in it
    name = os.fsdecode(b"caf\xe9")
    root = shutil.copytree(own_data, tmp_path / name)
    for path in [*root.glob("points/*"), *root.glob("labels/*")]:
        path.rename(path.with_stem(path.stem + name))
    config_file = init(root, tmp_path)
    checkpoint = tmp_path / "ckpt" / "best.pth"
    commands = [
        ["check", "--cfg", config_file, "--output_dir", tmp_path, "--json", tmp_path / "findings.json"],
        ["train", "--cfg", config_file, "--output_dir", tmp_path, "--epochs", 1, "--no_supervisor"],
        ["predict", root / "points", "--ckpt", checkpoint, "--out", tmp_path / "found"],
        ["show", root, "--out", tmp_path / "frames.png"],
    ]
    for command in commands:
        result = pcdet(*command)
        assert result.status == 0, result.output
    written = json.loads((tmp_path / "found" / f"000000{name}.json").read_text("utf-8"))
    assert written["scan"] == str(root / "points" / f"000000{name}.npy")
