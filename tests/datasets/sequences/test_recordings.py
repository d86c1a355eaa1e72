"""Argoverse 2, ONCE and a user's own recordings: their frames, merged scans, poses and velocities."""

import hashlib
import json
import pickle
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from harness import recordings
from harness.label_tools import assert_same_boxes, line, save, save_scan
from harness.recordings import CONFIGS, VELOCITY, WORLD_POINTS, boxes_at, seen_at, source_of, vehicle_pose
from harness.runs import TINY
from pcdet.config import load_config
from pcdet.datasets import Pipeline, collate, register_dataset
from pcdet.datasets.source import SOURCES
from pcdet.errors import ConfigError, DataError
from pcdet.io.poses import read_poses

MERGING = {"SEQUENCE_CONFIG": {"SAMPLE_OFFSET": [-2, 0], "EGO_RADIUS": 0}}


def download(name, root, training=True, **keys):
    return source_of(CONFIGS[name], recordings.write_download(name, root), training, **keys)


def assert_the_world_stands_still(points, lags, tolerance):
    """Each merged scan has the same points of the world."""
    scans = points.reshape(len(lags), len(WORLD_POINTS), -1)
    np.testing.assert_allclose(scans[:, :, :3] - scans[0, :, :3], 0, atol=tolerance)
    np.testing.assert_allclose(scans[:, 0, -1], lags, atol=1e-6)


def test_argoverse2s_frames(tmp_path):
    source = download("argoverse2", tmp_path, TRAIN_WITH_SPEED=True, **MERGING)
    assert source.frame_ids[0] == f"log-0/{recordings.ARGOVERSE2_START}"
    assert_the_world_stands_still(source.points(2), [0, 0.1, 0.2], tolerance=0.01)
    assert source.points(2)[0, 3] == 200
    for index in range(3):
        boxes, names = source.labels(index)
        assert names.tolist() == ["Regular_vehicle", "Pedestrian"]
        assert_same_boxes(boxes[:, :7], boxes_at(0.1 * index))
        np.testing.assert_allclose(boxes[:, 7:], [(VELOCITY @ source.pose(index)[:3, :3])[:2], [0, 0]], atol=1e-4)
    assert not source_of(CONFIGS["argoverse2"], tmp_path, False, DATA_SPLIT={"test": "test"}).labelled


def test_a_damaged_log_is_left_out(tmp_path, caplog):
    recordings.write_argoverse2_log(tmp_path / "sensor/train/bad")
    (tmp_path / "sensor/train/bad/annotations.feather").write_bytes(b"ARROW1")
    assert len(download("argoverse2", tmp_path)) == 3
    assert "bad/annotations.feather: cannot read the table" in caplog.text


def test_onces_frames_are_its_labelled_ones_and_merge_the_others(tmp_path):
    source = download("once", tmp_path, **MERGING)
    assert source.frame_ids == ["1616000000000", "1616000001500"]
    assert_same_boxes(source.labels(1)[0], boxes_at(1.5))
    assert_the_world_stands_still(source.points(1), [0, 0.5, 1], tolerance=1e-4)
    assert source.track_ids(0) is None
    assert len(source_of(CONFIGS["once"], tmp_path, False, DATA_SPLIT={"test": "test"})) == 4


def test_a_scan_without_a_pose_is_not_merged(tmp_path):
    path = recordings.write_download("once", tmp_path) / "data/000000/000000.json"
    content = json.loads(path.read_text())
    content["frames"][1]["pose"] = []
    save(path, content)
    assert_the_world_stands_still(source_of(CONFIGS["once"], tmp_path, **MERGING).points(1), [0, 0.5, 0.5], 1e-4)


def test_openpcdets_info_files_are_used_where_they_exist(tmp_path):
    once = {"sequence_id": "9", "frame_id": "5", "annos": {"name": np.array(["Bus"]), "boxes_3d": np.ones((1, 7))}}
    (tmp_path / "once_infos_val.pkl").write_bytes(pickle.dumps([once]))
    info_path = {"val": ["once_infos_val.pkl"], "test": ["once_infos_test.pkl"]}
    source = source_of(CONFIGS["once"], tmp_path, False, INFO_PATH=info_path)
    assert (source.labels(0)[1].tolist(), source.scan_file(0)) == (["Bus"], tmp_path / "data/9/lidar_roof/5.bin")

    annos = {"name": ["Bus"], "location": [[1, 2, 3]], "dimensions": [[4, 5, 6]], "rotation_y": [0.5]}
    infos = [
        {
            "uuid": f"log/{time}",
            "point_cloud": {"velodyne_path": f"{time}.bin"},
            "annos": annos | {"num_points_in_gt": [1]},
        }
        for time in (20, 3)
    ]
    (tmp_path / "argo2_infos_train.pkl").write_bytes(pickle.dumps(infos))
    source = source_of(CONFIGS["argoverse2"], tmp_path, INFO_PATH={"train": ["argo2_infos_train.pkl"]})
    assert (source.frame_ids, source.scan_file(0)) == (["log/3", "log/20"], tmp_path / "3.bin")
    assert source.labels(0)[0].tolist() == [[1, 2, 3, 4, 5, 6, 0.5]]


def test_poses_times_and_track_ids_reach_the_batch_and_stay_true(tmp_path):
    source = download("argoverse2", tmp_path, FRAME_FIELDS=["world_from_lidar", "timestamp", "track_ids"])
    config = load_config(CONFIGS["argoverse2"])
    pipeline = Pipeline(config.DATA_CONFIG, config.CLASS_NAMES, training=True)
    batch = collate(
        [pipeline(source.load(index), np.random.default_rng(index)) for index in (0, 2)], source.class_names
    )
    pedestrian = np.append(batch["gt_boxes"][1, 1, :3], 1)
    np.testing.assert_allclose(np.asarray(batch["world_from_lidar"][1]) @ pedestrian, [98, 47, 0, 1], atol=1e-4)
    assert batch["timestamp"].tolist() == [source.timestamp(0), recordings.ARGOVERSE2_START + 200_000_000]
    assert batch["track_ids"].tolist() == [["a", "b"]] * 2
    with pytest.raises(ConfigError, match="FRAME_FIELDS has track_ids, which ONCEDataset lacks"):
        download("once", tmp_path, FRAME_FIELDS=["track_ids"]).load(0)


def test_gt_sampling_keeps_the_points_of_its_time_range(tmp_path):
    source = download("argoverse2", tmp_path, **MERGING)
    step = {"NAME": "gt_sampling", "SAMPLE_GROUPS": 1, "FILTER_OBJ_POINTS_BY_TIMESTAMP": True, "TIME_RANGE": [0.1, 0]}
    config = source.settings.model_dump(by_alias=True) | {"DATA_AUGMENTOR": [step]}
    pipeline = Pipeline(config, source.class_names, training=True)
    pipeline.attach(source)
    empty = source.load(0).keep_boxes([])
    empty = empty.keep_points(np.zeros(len(empty.points), bool))
    lags = np.concatenate([pipeline(empty, np.random.default_rng(seed)).points[:, 4] for seed in range(8)])
    assert np.unique(lags).tolist() == pytest.approx([0, 0.1])


def test_a_plugin_keeps_a_name_that_pcdet_took_later(monkeypatch):
    monkeypatch.setattr(SOURCES, "classes", dict(SOURCES.classes))
    mine = register_dataset("WaymoDataset")(type("Mine", (), {}))
    assert SOURCES.classes["WaymoDataset"] is mine
    for name in ("WaymoDataset", "KittiDataset"):
        with pytest.raises(ConfigError, match="exists already"):
            register_dataset(name)(type("Another", (), {}))


def own_recording(root, pose_line, to_sensor):
    """Three scans at 5 Hz, in millimetres, from a sensor that may be tilted."""
    sensor_pose = np.eye(4)
    sensor_pose[:3, :3] = to_sensor.inv().as_matrix()
    lines = []
    for number in range(3):
        seconds = 0.2 * number
        save_scan(root / f"drive/lidar/{number}.pcd", 1000 * to_sensor.apply(seen_at(seconds, WORLD_POINTS)))
        rows = [line(*to_sensor.apply(box[:3]), *box[3:], "Car", row) for row, box in enumerate(boxes_at(seconds))]
        save(root / f"drive/labels/{number}.txt", "x y z l w h yaw class track_id\n" + "".join(rows))
        lines.append(pose_line(1_700_000_000 + seconds, vehicle_pose(seconds) @ sensor_pose))
    save(root / "drive/poses.txt", "".join(lines))


def tum_line(time, matrix):
    return line(time, *matrix[:3, 3], *Rotation.from_matrix(matrix[:3, :3]).as_quat())


def own_source(root, **keys):
    config = load_config(TINY)
    data = {"DATASET": "CustomDataset", "DATA_SPLIT": {"train": "all"}, "POSES": "poses.txt", "DATA_PATH": str(root)}
    features = ["x", "y", "z", "intensity", *keys.pop("time_features", ["timestamp"])]
    data["POINT_FEATURE_ENCODING"] = {"src_feature_list": features, "used_feature_list": features}
    data |= {key: config.DATA_CONFIG[key] for key in ("POINT_CLOUD_RANGE", "DATA_PROCESSOR")}
    pipeline = Pipeline(data | MERGING | keys, ["Car"], training=True)
    return pipeline.source_class(pipeline.settings, root, True, ["Car"])


@pytest.mark.parametrize("origin", [[1, 2, -1], "each_scan"])
@pytest.mark.parametrize(
    ("pose_line", "period"),
    [
        (tum_line, 0.2),
        (lambda time, matrix: line(time, *matrix.flat), 0.2),
        (lambda _, matrix: line(*matrix[:3].flat), 0.1),
    ],
)
def test_a_users_recording_is_merged_and_gets_velocities(tmp_path, pose_line, period, origin):
    angles = [0.1, 0.3, 0]
    own_recording(tmp_path, pose_line, Rotation.from_euler("xyz", angles).inv())
    source = own_source(tmp_path, TRAIN_WITH_SPEED=True, SCANS={"SCALE": 0.001, "ROTATION": angles, "ORIGIN": origin})
    points = source.points(2)
    assert_the_world_stands_still(points, [0, period, 2 * period], tolerance=1e-4)
    np.testing.assert_allclose((source.pose(2) @ [*points[0, :3], 1])[:3], WORLD_POINTS[0], atol=1e-4)
    expected = (VELOCITY @ vehicle_pose(0.2)[:3, :3])[:2] * 0.2 / period
    np.testing.assert_allclose(source.labels(1)[0][:, 7:], [expected, [0, 0]], atol=1e-4)
    assert source.object_database([]).boxes.shape == (6, 9)


def test_each_scan_can_have_a_feature_of_its_own(tmp_path):
    own_recording(tmp_path, tum_line, Rotation.identity())
    sequence = {"SAMPLE_OFFSET": [-1, 0], "ONEHOT_TIMESTAMP": True}
    points = own_source(tmp_path, SEQUENCE_CONFIG=sequence, time_features=["now", "before"]).points(1)
    assert points[[0, -1], 4:].tolist() == [[1, 0], [0, 1]]


def test_poses_must_go_with_the_scans(tmp_path):
    own_recording(tmp_path, tum_line, Rotation.identity())
    (tmp_path / "drive/lidar/1.pcd").unlink()
    with pytest.raises(DataError, match=r"has 3 poses, and .* has 2 scans"):
        own_source(tmp_path)
    with pytest.raises(ConfigError, match="need POSES"):
        own_source(tmp_path, POSES=None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 0 0 0 0 0 0 1\n1 0 0 0 0 0 0 1", ":2: the time is not later"),
        ("1 0 0 0 1 5 5 5", "no unit quaternion"),
        ("1 0 0 0 1 0 0 0 1 5 6 7", "not a rotation"),
        ("time x y z qw qx qy qz\n1 0 0 0 1 0 0 0", "not x y z qx qy qz qw"),
        ("# time x y z qw qx qy qz\n1 0 0 0 1 0 0 0", "not x y z qx qy qz qw"),
        ("1700000000000000000 0 0 0 0 0 0 1", "too large to be in seconds"),
        ("0 0 0 0 0 0 1", "7 fields"),
    ],
)
def test_a_bad_pose_is_named(tmp_path, text, message):
    save(tmp_path / "poses.txt", text)
    with pytest.raises(DataError, match=message):
        read_poses(tmp_path / "poses.txt")


def test_real_argoverse2_logs_raw_and_prepared(shared, tmp_path):
    root = shutil.copytree(shared / "data" / "argoverse2", tmp_path / "data")
    expected = json.loads((root / "expected_frames.json").read_text())
    for training, split in ((True, "train"), (False, "val")):
        raw = source_of(CONFIGS["argoverse2"], root, training)
        names = [f"argo2_infos_{split}.pkl"]
        prepared = source_of(CONFIGS["argoverse2"], root, training, INFO_PATH={"train": names, "test": names})
        assert raw.frame_ids == prepared.frame_ids
        for index, frame_id in enumerate(raw.frame_ids):
            assert hashlib.sha256(raw.points(index).tobytes()).hexdigest() == expected[frame_id]["points_sha256"]
            np.testing.assert_equal(raw.points(index)[::4], prepared.points(index))
            np.testing.assert_allclose(raw.pose(index), expected[frame_id]["city_from_ego"], atol=1e-9)
            assert raw.labels(index)[1].tolist() == prepared.labels(index)[1].tolist() == expected[frame_id]["names"]
            assert_same_boxes(raw.labels(index)[0], prepared.labels(index)[0], tolerance=1e-5)


def test_once_raw_and_as_openpcdet_prepared_it(shared, tmp_path):
    root = shutil.copytree(shared / "data" / "once" / "generated", tmp_path / "data")
    for training in (True, False):
        raw = source_of(CONFIGS["once"], root, training)
        prepared = source_of(shared / "data/openpcdet_cfgs/cfgs/once_models/second.yaml", root, training)
        assert raw.frame_ids == prepared.frame_ids
        np.testing.assert_equal(vars(raw.load(-1)), vars(prepared.load(-1)))
    source = source_of(CONFIGS["once"], root)
    ours, theirs = source.object_database([]), source.object_database(["once_dbinfos_train.pkl"])
    assert sorted(ours.boxes[:, 0]) == sorted(theirs.boxes[:, 0])
    assert ours.counts.sum() == pytest.approx(theirs.counts.sum(), rel=0.01)
