import os
import pickle
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import shapely

from harness.geometry import polygon
from harness.label_tools import EVIDENT, assert_same_boxes, export, parked_cars, save
from harness.runs import TINY, pcdet
from pcdet.datasets.kitti import KittiSource, camera
from pcdet.datasets.kitti.source import KittiSettings
from pcdet.errors import DataError
from pcdet.io.leases import leases_ending

OPENPCDET_FILES = {"INFO_PATH": {"train": ["kitti_infos_train.pkl"]}}
DATABASE = ["kitti_dbinfos_train.pkl"]


def source(root, **keys):
    block = {"DATASET": "KittiDataset", "DATA_PATH": "", "POINT_CLOUD_RANGE": [0, 0, 0, 1, 1, 1], "DATA_PROCESSOR": []}
    return KittiSource(KittiSettings.model_validate(block | keys), root, True, ["Car"])


def prepare(root, *more):
    return pcdet("prepare", "--cfg", TINY, "--set", "DATA_CONFIG.DATA_PATH", root, *more)


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def keep_first_label(root, frame="000000"):
    path = root / "training" / "label_2" / f"{frame}.txt"
    path.write_text(path.read_text().splitlines()[0])
    os.utime(path, (2e9, 2e9))


def test_the_database_has_each_objects_points(kitti):
    frames = source(kitti)
    database = frames.object_database([])
    points = frames.points(0)
    for row, box in enumerate(frames.labels(0)[0]):
        widened = polygon(box + np.array([0, 0, 0, 0.02, 0.02, 0, 0]))
        inside = shapely.contains_xy(widened, *points.T[:2]) & (abs(points[:, 2] - box[2]) <= box[5] / 2)
        np.testing.assert_allclose(database.points(np.array([row]), box[None, :3]), points[inside], atol=1e-5)


def test_preparation_runs_again_only_when_stale_and_touches_nothing_else(kitti):
    (kitti / "pcdet_prepared" / f"infos_train-{'0' * 16}").mkdir(parents=True)
    (kitti / "pcdet_prepared" / f"infos_train-{'0' * 16}" / "mine.txt").write_text("not pcdet's")
    before = contents(kitti)
    assert prepare(kitti).output.count("Prepared") == 3
    assert "Prepared" not in prepare(kitti).output
    assert before.items() <= contents(kitti).items()
    for frame in ("000000", "000001"):
        keep_first_label(kitti, frame)
        assert prepare(kitti).output.count("Prepared") == 2
    assert len(source(kitti).labels(0)[0]) == 1
    assert len(list(kitti.glob("pcdet_prepared/infos_train-*"))) == 3  # the user's, and the two newest


def test_prepared_data_is_kept_while_it_is_in_use_and_no_longer(kitti):
    with leases_ending():
        database = source(kitti).object_database([])
        for frame in ("000000", "000001", "000002"):
            keep_first_label(kitti, frame)
            prepare(kitti)
        assert len(database.points(np.array([0]), np.zeros((1, 3)))) == database.counts[0]
        assert len(list(kitti.glob("pcdet_prepared/objects_train-*"))) == 3
    keep_first_label(kitti, "000003")
    prepare(kitti)
    assert len(list(kitti.glob("pcdet_prepared/objects_train-*"))) == 2


def test_read_only_data_is_prepared_in_the_cache(kitti):
    kitti.chmod(0o555)
    before = contents(kitti)
    result = prepare(kitti)
    assert result.status == 0
    assert os.environ["PCDET_CACHE_DIR"] in result.output
    assert contents(kitti) == before


def test_damaged_prepared_data_says_how_to_mend_it(kitti):
    prepare(kitti)
    next(kitti.glob("pcdet_prepared/infos_train-*/boxes.npy")).write_bytes(b"PK")
    with pytest.raises(DataError, match="delete this folder"):
        source(kitti)


def test_images_and_planes_are_optional(kitti):
    for kind in ("image_2", "planes"):
        shutil.rmtree(kitti / "training" / kind)
    result = prepare(kitti)
    assert result.status == 0
    assert "no scan is cropped" in result.output
    assert result.output.count("have no road plane") == 1
    assert source(kitti).infos.camera(0).sees(np.array([[-9.0, 0, 0]])).all()


def test_kittis_own_camera_has_a_known_view_without_images(kitti, caplog):
    shutil.rmtree(kitti / "training" / "image_2")
    for path in (kitti / "training" / "calib").iterdir():
        path.write_text(re.sub(r"P2: \S+", "P2: 721.5377", path.read_text()))
    assert source(kitti).infos.camera(0).image_size.tolist() == [1242, 375]
    assert "assumes images of 1242 x 375" in caplog.text


def converted(root, name):
    frames = [parked_cars(np.random.default_rng(seed)) for seed in range(2)]
    export(EVIDENT[name], root / "training", frames)
    save(root / "ImageSets" / "train.txt", "0\n1")
    return frames


@pytest.mark.parametrize("name", ["kitti", "kitti from Waymo"])
def test_a_converters_layout_with_a_turned_camera(tmp_path, name):
    frames = converted(tmp_path, name)
    assert_same_boxes(source(tmp_path).labels(1)[0], frames[1])


def test_what_was_prepared_with_wrong_headings_is_not_reused(tmp_path, monkeypatch):
    frames = converted(tmp_path, "kitti")
    with monkeypatch.context() as earlier:
        earlier.setattr(camera, "_MAX_MISALIGNMENT", 9)
        assert abs(source(tmp_path).object_database([]).boxes[0, 6] - frames[0][0, 6]) > 0.1
        write_openpcdet_files(tmp_path)
    assert_same_boxes(source(tmp_path).labels(0)[0], frames[0])
    assert_same_boxes(source(tmp_path).object_database([]).boxes[:3, :7], frames[0])
    assert_same_boxes(source(tmp_path, **OPENPCDET_FILES).labels(0)[0], frames[0])


def write_openpcdet_files(root):
    """Its layout, filled from ours, with every box 100 m higher to tell the two apart."""
    infos = []
    for frame in source(root).infos:
        calib = {"P2": np.vstack([frame.camera.image_from_camera, [0, 0, 0, 1]]), "R0_rect": np.eye(4)}
        infos.append({
            "point_cloud": {"lidar_idx": frame.frame_id},
            "image": {"image_shape": np.array([375, 1242])},
            "calib": calib | {"Tr_velo_to_cam": frame.camera.camera_from_lidar},
            "annos": frame.objects.fields() | {"gt_boxes_lidar": frame.boxes + np.array([0, 0, 100, 0, 0, 0, 0])},
        })  # fmt: skip
    np.ones((2, 4), np.float32).tofile(root / "object.bin")
    entry = {"name": "Car", "path": "object.bin", "box3d_lidar": np.ones(7), "num_points_in_gt": 2, "difficulty": 0}
    (root / "kitti_infos_train.pkl").write_bytes(pickle.dumps(infos))
    (root / DATABASE[0]).write_bytes(pickle.dumps({"Car": [entry]}))


def test_openpcdets_files_are_used_until_the_labels_change(kitti):
    write_openpcdet_files(kitti)
    os.utime(kitti / "training" / "label_2" / "000001.txt", (2e9, 2e9))  # newer, but the same
    theirs = source(kitti, **OPENPCDET_FILES)
    assert (theirs.labels(0)[0][:, 2] > 90).all()
    assert theirs.object_database(DATABASE).points(np.array([0]), np.ones((1, 3))).tolist() == [[2, 2, 2, 1]] * 2
    keep_first_label(kitti)
    ours = source(kitti, **OPENPCDET_FILES)
    assert [z < 0 for z in ours.labels(0)[0][:, 2]] == [True]
    assert len(ours.object_database(DATABASE).names) > 1


def test_a_database_of_another_width_is_refused(kitti):
    write_openpcdet_files(kitti)
    np.ones((2, 4), np.float64).tofile(kitti / "object.bin")
    with pytest.raises(DataError, match=r"object\.bin: the file should hold 2 points of 4 float32"):
        source(kitti).object_database(DATABASE)


def test_whichever_of_split_and_info_path_was_changed_decides(kitti):
    assert len(source(kitti, DATA_SPLIT={"train": "val"}, **OPENPCDET_FILES)) == 4
    assert len(source(kitti, INFO_PATH={"train": ["kitti_infos_trainval.pkl"]})) == 12
    assert len(source(kitti, INFO_PATH={"train": ["kitti_infos_train.pkl", "kitti_infos_val.pkl"]})) == 12


@pytest.mark.parametrize("age", [".", "older_numpy"])
def test_our_preparation_equals_openpcdets(shared, tmp_path, age):
    root = shutil.copytree(shared / "data" / "kitti_prepared" / age, tmp_path / "kitti")
    root.chmod(0o755)
    (root / "training" / "velodyne").mkdir(parents=True)
    for archive in root.glob("*.tar.xz"):
        with tarfile.open(archive) as files:
            files.extractall(root, filter="data")
    theirs = source(root, **OPENPCDET_FILES)
    ours = source(shared / "data" / "kitti", DATA_SPLIT={"train": "trainval"})
    for frame in theirs.infos:
        np.testing.assert_allclose(ours.labels(ours.frame_ids.index(frame.frame_id))[0], frame.boxes, atol=1e-4)
    stored = theirs.object_database(DATABASE)
    prepared = ours.object_database([])
    files = []
    for frame in ours.infos:
        files += [f"{frame.frame_id}_{name}_{number}.bin" for number, name in enumerate(frame.boxed_objects.names)]
    rows = np.array([files.index(Path(file.decode()).name) for file in stored.files])
    np.testing.assert_allclose(prepared.boxes[rows], stored.boxes, atol=1e-4)
    assert prepared.difficulties[rows].tolist() == stored.difficulties.tolist()
    assert prepared.counts[rows].tolist() == stored.counts.tolist()
    centres = stored.boxes[:, :3]
    np.testing.assert_allclose(prepared.points(rows, centres), stored.points(np.arange(len(rows)), centres), atol=1e-4)
