"""Waymo's two releases, and OpenPCDet's files, as frames."""

import io
import pickle
import shutil

import numpy as np
import pytest

from harness.label_tools import save
from harness.recordings import CONFIGS, source_of
from harness.waymo_files import random_frames, write_parquet, write_tfrecord
from pcdet.datasets.cache import store
from pcdet.datasets.loading.messages import ArrayPickler
from pcdet.datasets.waymo import segments, tfrecord
from pcdet.errors import ConfigError, DataError

FRAMES = random_frames(3)
WRITERS = pytest.mark.parametrize("write", [write_tfrecord, write_parquet])


def waymo(root, training=True, **keys):
    return source_of(CONFIGS["waymo"], root, training, **keys)


@WRITERS
def test_points_and_labels_are_those_that_were_stored(tmp_path, write):
    write(tmp_path / "training", "7_100_120", FRAMES)
    source = waymo(tmp_path, TRAIN_WITH_SPEED=True, FILTER_EMPTY_BOXES_FOR_TRAIN=False)
    assert source.frame_ids == [f"segment-7_100_120_with_camera_labels_00{number}" for number in range(3)]

    frame = FRAMES[1]
    expected = frame.points()[:, :5]
    expected[:, 3] = np.tanh(expected[:, 3])
    np.testing.assert_allclose(source.points(1), expected, atol=1e-5)
    boxes, names = source.labels(1)
    assert names.tolist() == ["Vehicle", "Pedestrian", "Cyclist"]
    np.testing.assert_allclose(boxes[:, :7], [label.box for label in frame.objects[:3]], atol=1e-6)
    np.testing.assert_allclose(boxes[0, 7:], (np.linalg.inv(frame.pose) @ [3, 4, 0, 0])[:2], atol=1e-6)
    assert source.track_ids(1).tolist() == ["car", "walker", "hidden"]
    assert source.frame_key(1) == ("7_100_120", frame.timestamp)
    np.testing.assert_allclose(source.pose(1), frame.pose)


def test_the_keys_that_choose_points_labels_and_frames(tmp_path):
    for name in ("1", "2"):
        write_tfrecord(tmp_path / "training", name, FRAMES)
    keys = {"DISABLE_NLZ_FLAG_ON_POINTS": False, "POINTS_TANH_DIM": [4], "SAMPLED_INTERVAL": {"train": 2}}
    source = waymo(tmp_path, **keys)
    assert [source.frame_key(index)[0] + source.frame_ids[index][-1] for index in range(3)] == ["10", "12", "21"]
    stored = FRAMES[0].points()
    outside = stored[stored[:, 5] < 0]
    np.testing.assert_allclose(source.points(0)[:, 3:], np.c_[outside[:, 3], np.tanh(outside[:, 4])], atol=1e-6)
    assert source.labels(0)[1].tolist() == ["Vehicle", "Pedestrian"]
    with pytest.raises(ConfigError, match="list x, y, z, intensity, elongation, timestamp"):
        waymo(tmp_path, SEQUENCE_CONFIG={"SAMPLE_OFFSET": [-1, 0]}, POINT_FEATURE_ENCODING={})


def test_merged_frames_repeat_the_first_and_lose_the_present_vehicles_surroundings(tmp_path):
    write_tfrecord(tmp_path / "training", "1", FRAMES)
    scene = waymo(tmp_path, SEQUENCE_CONFIG={"SAMPLE_OFFSET": [-2, 0], "EGO_RADIUS": 3}).load(1)
    earlier = np.c_[FRAMES[0].points()[:, :3], np.ones(len(FRAMES[0].points()))]
    moved = (earlier @ (np.linalg.inv(FRAMES[1].pose) @ FRAMES[0].pose).T)[:, :3]
    moved = moved[np.abs(moved[:, :2]).max(axis=1) >= 3]
    np.testing.assert_allclose(scene.points[:, :3], np.r_[FRAMES[1].points()[:, :3], moved, moved], atol=1e-5)
    assert scene.points[:, 5].tolist() == pytest.approx([0] * len(FRAMES[1].points()) + [0.1] * 2 * len(moved))
    np.testing.assert_allclose(scene.fields["poses"], np.r_[FRAMES[1].pose, FRAMES[0].pose, FRAMES[0].pose], atol=1e-3)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-3])


@pytest.mark.parametrize(
    ("write", "damage", "message"),
    [
        (write_tfrecord, flip_a_bit, "is damaged"),
        (write_tfrecord, cut_off, "cut off"),
        (write_tfrecord, lambda path: path.write_bytes(b""), "no frames"),
        (write_tfrecord, lambda path: path.unlink(), "the segment 1 is missing"),
        (write_parquet, cut_off, "cannot read the table"),
        (write_parquet, lambda path: (path.parents[1] / "lidar_box" / path.name).unlink(), "the file is missing"),
    ],
)
def test_a_bad_segment_is_named_and_left_out_until_it_is_restored(tmp_path, caplog, write, damage, message):
    save(tmp_path / "ImageSets" / "train.txt", "segment-1_with_camera_labels.tfrecord\nsegment-2.tfrecord")
    write(tmp_path / "training", "2", FRAMES)
    damage(write(tmp_path / "training", "1", FRAMES))
    assert len(waymo(tmp_path)) == 3
    assert message in caplog.text
    caplog.clear()
    waymo(tmp_path)
    assert "1 of 2 recordings are missing or damaged" in caplog.text
    write(tmp_path / "training", "1", FRAMES)
    assert len(waymo(tmp_path)) == 6


def test_a_stopped_preparation_goes_on_and_outlasts_the_download(tmp_path, monkeypatch):
    paths = [write_tfrecord(tmp_path / "raw_data", name, FRAMES) for name in "12"]
    paths = [path.rename(path.with_name(f"individual_files_training_{path.name}")) for path in paths]
    converted = []

    def convert(path, folder):
        if path == paths[1] and not stopped:
            stopped.append(True)
            raise KeyboardInterrupt
        converted.append(path)
        return tfrecord.convert_tfrecord(path, folder)

    stopped = []
    monkeypatch.setattr(segments, "convert_tfrecord", convert)
    with pytest.raises(KeyboardInterrupt):
        waymo(tmp_path)
    points = waymo(tmp_path).points(5)
    assert converted == paths
    shutil.rmtree(tmp_path / "raw_data")
    np.testing.assert_equal(waymo(tmp_path).points(5), points)


def test_a_worker_gets_the_same_frames_from_a_mapped_index(tmp_path, monkeypatch):
    write_tfrecord(tmp_path / "training", "1", FRAMES)
    source = waymo(tmp_path, SAMPLED_INTERVAL={"train": 2})
    monkeypatch.setattr(store, "_MAPPED_FROM", 0)
    pickled = io.BytesIO()
    ArrayPickler(pickled).dump(waymo(tmp_path, SAMPLED_INTERVAL={"train": 2}))
    copy = pickle.loads(pickled.getvalue())
    assert isinstance(copy.infos.boxes, np.memmap)
    assert list(copy.frame_ids) == source.frame_ids
    np.testing.assert_equal(vars(copy.load(1)), vars(source.load(1)))


def test_a_folder_without_segments_is_refused(tmp_path):
    with pytest.raises(DataError, match="no recording of the split train was found"):
        waymo(tmp_path)


def test_the_object_database_thins_the_common_classes(tmp_path):
    for name in "12":
        write_tfrecord(tmp_path / "training", name, random_frames(5))
    source = waymo(tmp_path)
    database = source.object_database([])
    assert [(database.names == name).sum() for name in source.class_names] == [4, 6, 10]
    last_vehicle = np.flatnonzero(database.names == "Vehicle")[-1:]
    points = database.points(last_vehicle, database.boxes[last_vehicle, :3])
    assert len(points) > 3
    assert np.abs(points[:, None] - source.points(9)).max(axis=2).min(axis=1).max() < 1e-5


def test_openpcdets_files_are_used_where_they_exist(tmp_path):
    folder = tmp_path / "waymo_processed_data_v0_5_0" / "training_segment-1"
    folder.mkdir(parents=True)
    np.save(folder / "0000.npy", np.float32([[1, 2, 3, 0, 0.5, -1]]))
    annos = {"name": ["Sign"], "gt_boxes_lidar": np.ones((1, 7)), "num_points_in_gt": [3], "difficulty": [0]}
    info = {"point_cloud": {"sample_idx": 0}, "metadata": {"context_name": "one", "timestamp_micros": 5}}
    info |= {"pose": np.eye(4), "annos": annos | {"obj_ids": ["a"]}}
    (folder / "training_segment-1.pkl").write_bytes(pickle.dumps([info]))
    write_tfrecord(tmp_path / "raw_data", "2", FRAMES)
    save(tmp_path / "ImageSets" / "train.txt", "segment-1_with_camera_labels.tfrecord\n2")

    source = waymo(tmp_path)
    assert len(source) == 4
    assert source.points(0).tolist() == [[1, 2, 3, 0, 0.5]]
    assert (source.labels(0)[1].tolist(), source.frame_key(0)) == (["Sign"], ("one", 5))
    assert source.labels(1)[1].tolist() == ["Vehicle", "Pedestrian"]


SAMPLE_KEYS = {
    "single": {},
    "single_nlz_dropped_tanh34": {"DISABLE_NLZ_FLAG_ON_POINTS": False, "POINTS_TANH_DIM": [3, 4]},
    "multi_frame1": {"SEQUENCE_CONFIG": {"SAMPLE_OFFSET": [-3, 0]}, "TRAIN_WITH_SPEED": True},
    "multi_frame3": {"SEQUENCE_CONFIG": {"SAMPLE_OFFSET": [-3, 0]}, "TRAIN_WITH_SPEED": True},
}


@pytest.mark.parametrize("parts", [("ImageSets", "raw_data"), ("ImageSets", "waymo_processed_data_v0_5_0"), ()])
def test_files_that_waymos_library_wrote_give_openpcdets_samples(shared, tmp_path, parts):
    folder = shared / "data" / "waymo" / "generated"
    for path in [folder / part for part in parts] or [folder / "v2" / "training"]:
        (tmp_path / path.name).symlink_to(path)
    expected = np.load(folder / "expected_samples.npz")
    for name, keys in SAMPLE_KEYS.items():
        scene = waymo(tmp_path, FILTER_EMPTY_BOXES_FOR_TRAIN=False, **keys).load(3 if name.endswith("3") else 1)
        assert len(scene.points) == expected[f"{name}/num_points"]
        np.testing.assert_allclose(scene.points[::20], expected[f"{name}/points_every_20th"], atol=0.01)
        boxes = expected[f"{name}/gt_boxes"]
        order, expected_order = np.argsort(scene.boxes[:, 0]), np.argsort(boxes[:, 0])
        np.testing.assert_allclose(scene.boxes[order], boxes[expected_order], atol=1e-4)
        assert scene.names[order].tolist() == expected[f"{name}/gt_names"][expected_order].tolist()
        if "SEQUENCE_CONFIG" in keys:
            np.testing.assert_allclose(scene.fields["poses"], expected[f"{name}/poses"], atol=1e-3)
