import json
import shutil

import numpy as np
import pytest

from harness.mistakes import MISTAKES, plant
from harness.runs import pcdet
from pcdet.autoconfig.data_facts import _held_out
from pcdet.config import load_config
from pcdet.io.labels.boxes import Labels
from pcdet.io.labels.text import format_text_labels, read_text_labels


def init(data, folder, *flags):
    result = pcdet("init", data, "--out", folder / "my.yaml", "--size", "small", *flags)
    assert result.status == 0, result.output
    return folder / "my.yaml"


@pytest.fixture
def problems(tmp_path, monkeypatch):
    monkeypatch.setattr("pcdet.checks.check.draw_views", lambda *_: None)

    def check(*flags):
        result = pcdet("check", "--output_dir", tmp_path, "--json", tmp_path / "found.json", *flags)
        found = [own for own in json.loads((tmp_path / "found.json").read_text())["findings"] if own["serious"]]
        assert (result.status, all(own["fix"] for own in found)) == (bool(found), True)
        return [own["kind"] for own in found]

    return check


@pytest.fixture(scope="module")
def anchor_config(own_data, tmp_path_factory):
    return init(own_data, tmp_path_factory.mktemp("config"), "--head", "anchor")


@pytest.mark.parametrize("kind", MISTAKES)
def test_each_mistake_is_named(own_data, anchor_config, tmp_path, problems, kind):
    assert kind in problems(*plant(kind, own_data, anchor_config, tmp_path / "planted"))


@pytest.mark.parametrize(
    "flags", ["--head anchor --encoder pillars", "--size base", "--size base --head anchor --encoder pillars", ""]
)
def test_what_init_writes_raises_no_alarm(own_data, tmp_path, problems, flags):
    assert problems("--cfg", init(own_data, tmp_path, *flags.split())) == []


@pytest.mark.parametrize("kind", ["degrees", "clockwise", "swap_length_width", "z_at_bottom"])
def test_init_finds_the_labels_convention(own_data, anchor_config, tmp_path, problems, kind):
    plant(kind, own_data, anchor_config, tmp_path / "planted")
    config = init(tmp_path / "planted", tmp_path)
    assert (load_config(config).DATA_CONFIG.LABELS, problems("--cfg", config)) == ({kind.upper(): True}, [])


def moved(own_data, root, scale, shift, columns=4):
    shutil.copytree(own_data, root)
    for number, path in enumerate(sorted(root.glob("points/*.npy"))):
        points = np.load(path).astype(float)
        boxes, names = read_text_labels(label := root / "labels" / f"{path.stem}.txt")
        points[:, :3], boxes[:, :3], boxes[:, 3:6] = (
            scale * points[:, :3] + shift(number),
            scale * boxes[:, :3] + shift(number),
            scale * boxes[:, 3:6],
        )
        np.save(path, points[:, :columns])
        label.write_text(
            format_text_labels(Labels(boxes, np.where(boxes[:, 3] > 4 * scale, "No: 1 é", names))), encoding="utf-8"
        )
    return root


@pytest.mark.parametrize(
    ("scale", "shift", "origin"),
    [
        (0.15, lambda _: 0, [0, 0]),
        (9, lambda _: 0, [0, 0]),
        (1, lambda _: np.array([5e5, 54e5, 300]), pytest.approx([5e5 + 25, 54e5], abs=15)),
        (1, lambda n: np.array([5e5 + 90 * n, 54e5, 300 + n]), "ea"),
    ],
    ids=["a room", "a harbour", "a surveyed site", "a surveyed road"],
)
def test_the_grid_follows_the_scene(own_data, tmp_path, problems, scale, shift, origin):
    config = init(moved(own_data, tmp_path / "data", scale, shift, columns=3), tmp_path)
    data = load_config(config).DATA_CONFIG
    assert (data.SCANS.ORIGIN[:2], data.POINT_FEATURE_ENCODING.used_feature_list) == (origin, ["x", "y", "z"])
    assert data.DATA_PROCESSOR[2].VOXEL_SIZE[0] == pytest.approx(0.21 * scale, rel=0.1)
    assert (sorted(load_config(config).CLASS_NAMES), problems("--cfg", config)) == (["No: 1 é", "car"], [])


def test_splits_keep_neighbours_together():
    assert _held_out([str(n) for n in range(10)]) == [("8", "9")]
    assert _held_out([str(n) for n in range(200)]) == [("80", "99"), ("180", "199")]
    assert _held_out([f"{drive}/{n}" for drive in "abcdef" for n in range(3)]) == [("e/0", "e/2")]
    assert _held_out(["train/1", "train/2", "val/1"]) == [("val/1", "val/1")]


def test_chosen_classes_and_refusals(own_data, tmp_path, problems):
    root = moved(own_data, tmp_path / "data", 1, lambda _: 0)
    assert problems("--cfg", config := init(root, tmp_path, "--classes", "CAR")) == []
    assert load_config(config).DATA_CONFIG.LABELS == {"IGNORE": ["No: 1 é"]}
    shutil.rmtree(root / "labels")
    for data, out, message in (
        (root, "my", "the file exists"),
        (root, "b", "but no labels"),
        (root / "a", "b", "no such folder"),
    ):
        result = pcdet("init", data, "--out", tmp_path / f"{out}.yaml")
        assert (result.status, message in result.output) == (1, True)


def test_training_begins_with_the_quick_check(runner):
    key = "MODEL.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG.0.anchor_bottom_heights"
    result = runner.train("--epochs", 1, "--set", key, "[0.5]")
    assert (
        result.status,
        "do not match in height" in result.output,
        "anchor_bottom_heights: [-1.7" in result.output,
    ) == (0, True, True)


@pytest.mark.parametrize("name", ["labelling_tools/sustechpoints", "labelling_tools/supervisely_episode", "kitti"])
def test_real_projects_raise_no_alarm(shared, tmp_path, problems, name):
    config = init(shared / "data" / name, tmp_path)
    assert (problems("--cfg", config), load_config(config).DATA_CONFIG.get("LABELS", {}).keys() - {"IGNORE"}) == (
        [],
        set(),
    )
