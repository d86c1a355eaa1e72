"""Each label format, against projects that are written by the tools' own formulas."""

import json
import math
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import label_tools
from harness.geometry import random_boxes
from harness.label_tools import AMBIGUOUS, EVIDENT, assert_same_boxes, export, parked_cars, save, xyz
from pcdet.datasets import LabelFile, LabelFormat
from pcdet.datasets.custom.project import read_project
from pcdet.datasets.label_formats.base import LABEL_FORMATS
from pcdet.datasets.label_formats.upright import euler_box
from pcdet.errors import ConfigError, DataError
from pcdet.io.labels.boxes import Labels

SEEDS = st.integers(0, 2**31)
WRITABLE = [name for name, kind in LABEL_FORMATS.classes.items() if kind.write is not LabelFormat.write]


def cars(frames=2):
    rng = np.random.default_rng(0)
    return [parked_cars(rng) for _ in range(frames)]


def project_of(name, root):
    return export(EVIDENT[name], root, cars(), with_points=False)


def test_every_format_has_an_exporter():
    assert {name.split()[0] for name in EVIDENT | AMBIGUOUS} == LABEL_FORMATS.classes.keys()


@pytest.mark.parametrize("name", EVIDENT)
@settings(max_examples=5)
@given(seed=SEEDS)
def test_known_boxes_are_read_back(tmp_path_factory, name, seed):
    rng = np.random.default_rng(seed)
    frames = [random_boxes(rng, count, spread=60) for count in (4, 1, 3)]
    project = read_project(export(EVIDENT[name], tmp_path_factory.mktemp("project"), frames, with_points=False))
    assert project.formats == [name.split()[0]]
    assert project.doubts == []
    for frame, boxes in zip(project.frames, frames, strict=True):
        assert_same_boxes(frame.labels.boxes, boxes)
        assert set(frame.labels.names) == {"Car"}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_project_is_doubted_until_its_format_is_stated(tmp_path, name):
    export(AMBIGUOUS[name], tmp_path, cars(), with_points=False)
    [doubt] = read_project(tmp_path).doubts
    assert name in doubt.problem
    stated = read_project(tmp_path, [name])
    assert stated.doubts == []
    assert_same_boxes(stated.frames[1].labels.boxes, cars()[1])


@pytest.mark.parametrize("name", WRITABLE)
@settings(max_examples=5)
@given(seed=SEEDS, count=st.integers(0, 5))
def test_what_is_written_reads_back(tmp_path_factory, name, seed, count):
    root = tmp_path_factory.mktemp("project")
    scan = root / "points" / "a.pcd"
    save(scan, "")
    save(root / "calib" / "a.txt", label_tools.calibration())
    labels = Labels(random_boxes(np.random.default_rng(seed), count, spread=60), np.array(list("abcdé")[:count], str))
    label_format = LABEL_FORMATS.classes[name]()
    path = root / "labels" / label_format.file_name(scan, "a")
    save(path, label_format.write(labels.as_list(), LabelFile(path, [scan])))

    [frame] = read_project(root, [name]).frames
    assert_same_boxes(frame.labels.boxes, labels.boxes)
    assert frame.labels.names.tolist() == labels.names.tolist()


@pytest.mark.parametrize(
    "name", ["sustechpoints", "kitti_tracking", "supervisely_episode", "xtreme1", "openlabel for a recording"]
)
def test_an_object_keeps_its_track_id(tmp_path, name):
    first, second = read_project(project_of(name, tmp_path)).frames
    assert len(set(first.labels.track_ids)) == 3
    assert first.labels.track_ids.tolist() == second.labels.track_ids.tolist()


@pytest.mark.parametrize(
    ("angles", "product", "size", "heading"),
    [
        ([math.pi, 0, 0.5], "XYZ", [4, 2, 1], -0.5),
        ([math.pi, 0, 0.5], "ZYX", [4, 2, 1], 0.5),
        ([0, math.pi, 0.5], "ZYX", [4, 2, 1], 0.5 - math.pi),
        ([math.pi / 2, 0, 0.5], "ZYX", [4, 1, 2], 0.5),
        ([0, math.pi / 2, 0.5], "ZYX", [2, 1, 4], 0.5 + math.pi / 2),
        ([0.4, 0.6, 0.5], "ZYX", [4, 2, 1], 0.5),
    ],
)
def test_a_tilted_box_is_stood_upright(angles, product, size, heading):
    assert euler_box([1, 2, 3], [4, 2, 1], angles, product) == pytest.approx([1, 2, 3, *size, heading])


def test_one_large_angle_shows_that_a_folder_has_degrees(tmp_path):
    frames = cars()
    frames[0][:, 6] = 0.05
    project = read_project(export(lambda *a: EVIDENT["labelcloud_centroid_abs"](*a, version=None), tmp_path, frames))
    assert project.doubts == []
    assert_same_boxes(project.frames[0].labels.boxes, frames[0])


def test_degrees_in_a_project_of_radians_are_refused(tmp_path):
    project_of("labelcloud_centroid_abs", tmp_path)
    save(tmp_path / "labels/_classes.json", {"format": "centroid_rel"})
    with pytest.raises(DataError, match="centroid_rel has radians"):
        read_project(tmp_path)


def test_kittis_lines_keep_their_meaning_in_label_cloud(tmp_path):
    project_of("labelcloud_kitti", tmp_path)
    [box, *_] = cars()[0]
    save(tmp_path / "labels/0.txt", label_tools.kitti_line(box))
    assert_same_boxes(read_project(tmp_path).frames[0].labels.boxes, [box])


def test_a_stated_format_is_read_strictly(tmp_path, caplog):
    project_of("cvat_supervisely", tmp_path)
    assert read_project(tmp_path, ["supervisely"]).formats == ["supervisely"]
    assert "look like cvat_supervisely, but are read as supervisely" in caplog.text
    with pytest.raises(DataError, match=r"looks like cvat_supervisely, but LABELS\.FORMAT is text"):
        read_project(tmp_path, ["text"])
    with pytest.raises(DataError, match="not a label file in the format sustechpoints"):
        read_project(tmp_path, ["sustechpoints"])
    with pytest.raises(ConfigError, match="did you mean supervisely"):
        read_project(tmp_path, ["supervisly"])


def test_recordings_may_come_from_different_tools(tmp_path):
    names = ["cvat_supervisely", "sustechpoints", "supervisely"]
    for name in names:
        project_of(name, tmp_path / name)
    for frame in read_project(tmp_path, names).frames:
        assert_same_boxes(frame.labels.boxes, cars()[int(frame.scan.stem)])


def test_rival_folders_of_labels_are_doubted_until_one_is_named(tmp_path):
    project_of("text", tmp_path)
    shutil.copytree(tmp_path / "labels", tmp_path / "labels_new")
    assert read_project(tmp_path).doubts == []
    save(tmp_path / "labels_new/1.txt", "")
    [doubt] = read_project(tmp_path).doubts
    assert "labels and labels_new have different labels" in doubt.problem
    chosen = read_project(tmp_path, label_folder="labels_new")
    assert chosen.doubts == []
    assert not chosen.frames[1].has_objects


def test_other_files_beside_unlabelled_scans_are_passed_over(tmp_path):
    save(tmp_path / "points/a.pcd", "")
    save(tmp_path / "notes.json", "{ not JSON")
    (tmp_path / "custom_infos_train.pkl").write_bytes(pickle.dumps([{"point_cloud": {}}]))
    assert read_project(tmp_path).labelled == []


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    save(path, content)


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("xtreme1", "result/0.json", lambda sets: sets[1].update(sourceName="another"), "none is called Ground Truth"),
        ("sustechpoints", "label/0.json", lambda records: records[0].update(obj_type=None), "box 1 needs a class"),
        ("sustechpoints", "label/0.json", lambda records: records.insert(0, xyz(1, 2, 3)), "no label format"),
        (
            "openlabel for a recording",
            "drive.json",
            lambda content: content["openlabel"]["coordinate_systems"]["roof"].clear(),
            "no poses lead from the boxes' coordinate system world",
        ),
    ],
)
def test_a_file_that_cannot_be_understood_is_named(tmp_path, name, file, change, message):
    edit_json(project_of(name, tmp_path) / file, change)
    with pytest.raises(DataError, match=message) as raised:
        read_project(tmp_path)
    assert raised.value.path == tmp_path / file


def test_a_recordings_file_that_was_cut_short_is_not_taken_for_no_labels(tmp_path):
    path = project_of("openlabel for a recording", tmp_path) / "drive.json"
    path.write_text(path.read_text()[:-20])
    with pytest.raises(DataError, match="not valid JSON") as raised:
        read_project(tmp_path)
    assert raised.value.path == path


def test_an_early_info_file_is_refused_with_its_remedy(tmp_path):
    save(tmp_path / "points/a.pcd", "")
    (tmp_path / "my_infos_train.pkl").write_bytes(pickle.dumps({"infos": [], "metadata": {}}))
    with pytest.raises(DataError, match="update_infos_to_v2"):
        read_project(tmp_path)


def test_real_tracking_labels(shared, tmp_path):
    source = shared / "data" / "tracking"
    label_file = min((source / "label_02").iterdir())
    lines = [line.split() for line in label_file.read_text().splitlines() if "DontCare" not in line]
    for folder in ("label_02", "calib"):
        shutil.copytree(source / folder, tmp_path / folder)
    for number in range(int(lines[-1][0]) + 1):
        save(tmp_path / "velodyne" / label_file.stem / f"{number:06}.bin", "")

    frames = [frame.labels for frame in read_project(tmp_path).frames if frame.has_objects]
    assert np.concatenate([labels.track_ids for labels in frames]).tolist() == [line[1] for line in lines]
    boxes = np.concatenate([labels.boxes for labels in frames])
    np.testing.assert_allclose(boxes[:, 6], [-math.pi / 2 - float(line[16]) for line in lines], atol=1e-5)
