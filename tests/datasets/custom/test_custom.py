import json
import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.geometry import random_boxes
from harness.label_tools import assert_same_boxes
from pcdet.checks.label_conventions import CONVENTIONS
from pcdet.datasets.custom.project import read_project
from pcdet.errors import DataError
from pcdet.experiment import Experiment
from pcdet.io.labels.text import read_text_labels
from pcdet.io.scans import read_cloud
from pcdet.ops import points_in_boxes

BOX = [1.5, -2, 0.5, 4, 2, 1, 0.25]
LINE = "1.5 -2 0.5 4 2 1 0.25"
PCD = "FIELDS x y z\nPOINTS 1\nDATA ascii\n1 2 3\n"


def xyz(*values):
    return dict(zip("xyz", values, strict=True))


def make(root, files):
    for name, content in files.items():
        if not isinstance(content, str):
            content = json.dumps(content)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content, encoding="utf-8")
    return root


def source(root, training=True, classes=("car",), **keys):
    grid = {"NAME": "transform_points_to_voxels_placeholder", "VOXEL_SIZE": [1, 1, 1]}
    data = {
        "DATASET": "CustomDataset",
        "DATA_PATH": str(root),
        "POINT_CLOUD_RANGE": [-9] * 3 + [9] * 3,
        "DATA_PROCESSOR": [grid],
    }
    return Experiment({"CLASS_NAMES": classes, "DATA_CONFIG": data | keys}, root).source(training)


@pytest.mark.parametrize(
    "text",
    [
        f"{LINE} vélo rouge",
        f"\ufeff\r\n{LINE}\tve\u0301lo  rouge\r\n\r\n0 0 0 -1 -1 -1 0 DontCare",
        f'x,y,z,dx,dy,dz,heading,name\n{LINE.replace(" ", ", ")},"vélo rouge"',
        f"{LINE.replace(' ', ';').replace('.', ',')};vélo rouge",
        f"# a comment\nvélo rouge {LINE}",
        "Class Yaw X Y Z Width Length Height\nvélo rouge 0.25 1.5 -2 0.5 2 4 1",
    ],
)
def test_a_text_label_in_many_spellings(tmp_path, text):
    boxes, names, _ = read_text_labels(make(tmp_path, {"a.txt": text}) / "a.txt")
    assert boxes.tolist() == [BOX]
    assert names.tolist() == ["vélo rouge"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"\n{LINE}", "a.txt:2: the line has 7 fields"),
        ("1 2 3 4 five 6 7 car", "a.txt:1: dy is 'five'"),
        ("1 2 3 4 0 6 7 car", "a.txt:1: dx, dy and dz must be positive"),
        (f"{LINE} 0.9 car", "more than 7 numbers"),
        ("some words", "neither a box nor a header"),
        (f"{LINE} car\n" * 10_001, "more than 10,000 boxes"),
        (f"{LINE} car\n#DIV/0! 2 3 4 5 6 7 car", "a.txt:2: x is '#DIV/0!'"),
        (f"x y z dx dy dz heading kind remark\n{LINE} car checked", "which column has the class"),
    ],
    ids=range(8),
)
def test_a_bad_label_names_its_line(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read_text_labels(make(tmp_path, {"a.txt": text}) / "a.txt")


FIGURE = {
    "objectId": 5,
    "geometry": {"position": xyz(*BOX[:3]), "dimensions": xyz(2, 4, 1), "rotation": xyz(0, 0, 0.25 - math.pi / 2)},
}
TRACKLET = """<r><tracklets><item><objectType>car</objectType><w>4</w><h>2</h><l>1</l><first_frame>3</first_frame>
<poses><item><tx>1.5</tx><ty>-2</ty><tz>0.5</tz><rz>0.25</rz></item></poses></item></tracklets></r>"""
PROJECTS = {
    "text beside the scan": {"a.pcd": PCD, "A.txt": f"{LINE} car", "README.txt": "notes"},
    "text scans": {"scans/a.txt": "1 2 3", "labels/a.txt": f"{LINE} car", "notes.txt": "1"},
    "two versions of the scans": {"reduced/b.pcd": PCD, "velodyne/b.bin": "", "labels/b.txt": f"{LINE} car"},
    "a frame list with blanks": {
        "velodyne_points/data/a b.pcd": PCD,
        "frame_list.txt": "3 a b",
        "tracklet_labels.xml": TRACKLET,
    },
    "an episode's map of frames": {
        "e/pointcloud/a.pcd": PCD,
        "e/frame_pointcloud_map.json": {"7": "a.pcd"},
        "e/annotation.json": {
            "objects": [{"id": 5, "classTitle": "car"}],
            "frames": [{"index": 7, "figures": [FIGURE]}],
        },
    },
}


@pytest.mark.parametrize("name", PROJECTS)
def test_a_scan_is_matched_with_its_labels(tmp_path, name):
    [frame] = read_project(make(tmp_path, PROJECTS[name])).frames
    np.testing.assert_allclose(frame.labels.boxes, [BOX], atol=1e-9)
    assert frame.labels.names[0].lower() == "car"


def test_kittis_layout_gives_the_kitti_sources_frames(scenes):
    custom_source = source(scenes, classes=["Car"], FOV_POINTS_ONLY=True)
    kitti_source = source(scenes, DATASET="KittiDataset")
    assert custom_source.frame_ids == kitti_source.frame_ids
    expected = vars(kitti_source.load(1))
    for name, value in vars(custom_source.load(1)).items():
        if value is not None and name != "cameras":  # a folder has those only with a CAMERA_CONFIG
            np.testing.assert_equal(value, expected[name])


@given(st.sampled_from(CONVENTIONS), st.booleans(), st.sampled_from([1, 0.001]), st.integers(0, 2**31))
def test_a_convention_is_undone(flags, facing_y, scale, seed):
    convention = flags.model_copy(update={"facing_y": facing_y, "scale": scale})
    boxes = random_boxes(np.random.default_rng(seed), 3)
    assert_same_boxes(convention.decode(convention.encode(boxes)), boxes, tolerance=1e-12)


def test_names_conventions_and_survey_coordinates(tmp_path):
    lines = [
        "500001.5 5399998 100 2 4 1 -90 CAR",
        "500001.5 5399998 100 2 4 1 0 mini_van",
        "500001 5399998 100 1 1 1 0 dog",
    ]
    make(
        tmp_path,
        {
            "labels/1.txt": "\n".join(lines),
            "points/1.csv": "500000.01,5400000.02,100.5,1000\n",
            "ImageSets/train.txt": "001",
        },
    )
    labels = {
        "DEGREES": True,
        "CLOCKWISE": True,
        "SWAP_LENGTH_WIDTH": True,
        "Z_AT_BOTTOM": True,
        "RENAME": {"Mini Van": "car"},
    }
    scans = {"ORIGIN": [500_000, 5_400_000, 100], "INTENSITY_RANGE": [0, 4000]}
    converted = source(tmp_path, LABELS=labels, SCANS=scans)
    assert converted.points(0)[0].tolist() == pytest.approx([0.01, 0.02, 0.5, 0.25])
    boxes, names = converted.labels(0)
    assert boxes[0].tolist() == pytest.approx([*BOX[:6], math.pi / 2])
    assert names.tolist() == ["car", "car", "dog"]
    assert converted.settings.label_settings.degrees
    assert converted.settings.scan_settings.intensity_range == (0, 4000)


def test_recordings_splits_and_unlabelled_scans(tmp_path, caplog):
    files = {f"{drive}/lidar/scan{n}.pcd": PCD for drive in "ab" for n in (8, 9, 10)}
    make(tmp_path, files | {name.replace("lidar", "label")[:-3] + "txt": "" for name in list(files)[:-1]})
    frames = [source(tmp_path, training, HELD_OUT=[["a/scan9", "b/scan8"]]).frame_ids for training in (True, False)]
    assert frames == [["a/scan8", "b/scan9"], ["a/scan9", "a/scan10", "b/scan8"]]
    assert "1 scans have no label file and are left out: b/scan10" in caplog.text
    with pytest.raises(DataError, match="the split list is missing"):
        source(tmp_path)
    for listed, message in (("b/scan7", "train.txt:1: there is no scan"), ("a/scan8\nb/scan10", "1 of its")):
        make(tmp_path, {"ImageSets/train.txt": listed})
        with pytest.raises(DataError, match=message):
            source(tmp_path)


def test_an_edited_label_reaches_the_object_database(own_data, tmp_path):
    root = shutil.copytree(own_data, tmp_path / "copy")
    keys = {"DATA_SPLIT": {"train": "all"}}
    assert "dog" not in source(root, **keys).object_database([]).names
    (root / "labels" / "000003.txt").write_text(f"{LINE} dog")
    assert "dog" in source(root, **keys).object_database([]).names


@pytest.mark.parametrize(
    ("name", "frames", "boxes"),
    [
        ("sustechpoints", 4, None),
        ("labelcloud", 1, 1),
        ("supervisely_episode", 20, None),
        ("cvat_kitti_raw", 3, 4),
        ("cvat_sly_pointcloud", 2, 3),
    ],
)
def test_the_tools_own_projects(shared, name, frames, boxes):
    project = read_project(shared / "data" / "labelling_tools" / name)
    total = sum(len(frame.labels.names) for frame in project.labelled)
    documents = [path.read_text() for path in project.root.glob("**/*.json")]
    marks = sum(text.count('"psr"') + text.count('"objectKey"') for text in documents)
    assert len(project.labelled) == frames
    assert total == (boxes or marks)
    if name.startswith("cvat"):  # whose samples are toys
        return

    def points_in_each_box(turn):
        counts = []
        for frame in project.labelled:
            turned = torch.from_numpy(frame.labels.boxes + turn * np.eye(7)[6])
            counts.append(points_in_boxes(torch.from_numpy(read_cloud(frame.scan).xyz), turned).sum(1))
        return torch.cat(counts)

    as_labelled = points_in_each_box(0)
    assert (as_labelled > 0).float().mean() > 0.95
    assert as_labelled.sum() > 1.1 * points_in_each_box(math.pi / 2).sum()
