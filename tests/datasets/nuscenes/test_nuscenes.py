import io
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from harness.nuscenes_tables import VERSION, write_tables
from harness.runs import ROOT, TINY_DRIVES, drives_experiment, pcdet
from pcdet.config import load_config
from pcdet.datasets import Pipeline, Scene
from pcdet.datasets.cache import store
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.datasets.loading.messages import ArrayPickler
from pcdet.datasets.nuscenes.splits import official_scenes
from pcdet.errors import DataError
from pcdet.experiment import Experiment
from pcdet.ops import points_in_boxes


@pytest.fixture
def copied(drives, tmp_path):
    return shutil.copytree(drives, tmp_path / "drives", ignore=shutil.ignore_patterns("pcdet_prepared"))


def test_the_official_splits_have_their_sizes_and_share_no_scene():
    splits = [official_scenes(name) for name in ("train", "val", "test")]
    assert [len(scenes) for scenes in splits] == [700, 150, 150]
    assert len(set().union(*splits)) == 1000


def test_earlier_scans_land_where_each_car_was_then(drives):
    source = drives_experiment(drives).source(True)
    points = source.points(2)
    boxes, _ = source.labels(2)
    assert np.unique(points[:, 4]).tolist() == pytest.approx([0, 0.1, 0.2], abs=1e-5)
    assert np.linalg.norm(boxes[:, 7:], axis=1).max() > 1

    def held(lag, speed_factor):
        then = boxes + np.pad(-lag * speed_factor * boxes[:, 7:], ((0, 0), (0, 7)))
        sweep = points[(np.abs(points[:, 4] - lag) < 1e-3) & (points[:, 2] > -1.5)]
        return points_in_boxes(torch.from_numpy(sweep), torch.from_numpy(then), 0.06).sum().item()

    assert held(0.2, 1) > max(held(0.2, 0), held(0.2, 2), 0.7 * held(0, 1))


def test_only_earlier_scans_lose_the_cars_own_returns(copied):
    source = drives_experiment(copied).source(True)
    for sweep in range(3):
        np.array([[0.5, -0.9, 0, 7, 31], [0.5, 1.1, 0, 9, 31]], np.float32).tofile(source.scan_file(2, sweep))
    assert source.points(2)[:, 3].tolist() == [7, 9, 9, 9]


def write_openpcdet_infos(source, folder):
    """With every box 100 m higher, to tell them from the tables'."""
    infos = source.infos

    def sweep_record(row, sweep):
        lag = infos.lags[row, sweep]
        motion = None
        if lag:
            motion = np.vstack([infos.lidar_from_scan[row, sweep], [0, 0, 0, 1]])
        return {"lidar_path": infos.scans[row, sweep].decode(), "time_lag": lag, "transform_matrix": motion}

    records = []
    for index, row in enumerate(source.rows):
        sweeps = [sweep_record(row, 1), sweep_record(row, 2)]
        boxes, names = source.labels(index)
        records.append({
            "token": source.frame_ids[index], "lidar_path": infos.scans[row, 0].decode(), "sweeps": sweeps,
            "ref_from_car": np.eye(4), "car_from_global": np.linalg.inv(infos.global_from_lidar[row]),
            "gt_boxes": boxes + 100 * np.eye(9)[2], "gt_names": names, "num_lidar_pts": np.arange(len(names)),
        })  # fmt: skip
    (folder / "nuscenes_infos_10sweeps_train.pkl").write_bytes(pickle.dumps(records))


def test_openpcdets_infos_give_the_same_frames(copied):
    ours = drives_experiment(copied).source(True)
    named = {"DATA_CONFIG__INFO_PATH": "{train: [nuscenes_infos_10sweeps_train.pkl]}"}
    assert drives_experiment(copied, **named).source(True).frame_ids == ours.frame_ids  # absent, so from the tables
    write_openpcdet_infos(ours, copied / "v1.0-trainval")
    theirs = drives_experiment(copied, **named).source(True)
    for index in (0, 3):
        np.testing.assert_allclose(theirs.points(index), ours.points(index), atol=1e-6)
        np.testing.assert_allclose(theirs.labels(index)[0] - 100 * np.eye(9)[2], ours.labels(index)[0][1:], atol=1e-4)
    np.testing.assert_allclose(theirs.infos.global_from_lidar, ours.infos.global_from_lidar[ours.rows], atol=1e-9)
    with pytest.raises(DataError, match="has 3 sweeps for each sample, but MAX_SWEEPS is 5"):
        drives_experiment(copied, DATA_CONFIG__MAX_SWEEPS=5, **named).source(True)


def test_balanced_resampling_draws_each_class_equally(tmp_path):
    write_tables(tmp_path, seed=1)
    path = tmp_path / VERSION / "sample_annotation.json"
    rows = json.loads(path.read_text())

    def is_truck(row):
        return int(row["instance_token"].split()[-1]) % 12 == 1

    path.write_text(json.dumps([row for row in rows if not is_truck(row) or row["sample_token"] == "scene-0103/2"]))
    keys = {
        "DATA_CONFIG__VERSION": VERSION,
        "DATA_CONFIG__DATA_SPLIT": "{train: val}",
        "CLASS_NAMES": "[car, truck, tram]",
    }
    source = drives_experiment(tmp_path, **keys).source(True)
    with_cars = sum("car" in source._all_objects(index).names for index in range(len(source)))
    drawn = source.training_indices(np.random.default_rng(0))
    each = (with_cars + 1) // 2
    assert len(drawn) == 2 * each
    assert drawn[each:].tolist() == [2] * each


@pytest.mark.parametrize(("keys", "expected"), [({}, [0, 0]), ({"DATA_CONFIG__PRED_VELOCITY": "false"}, [])])
def test_unknown_velocities(drives, keys, expected):
    assert drives_experiment(drives, **keys).source(True).as_labels(np.full((1, 9), np.nan))[0, 7:].tolist() == expected


def test_augmentations_turn_a_velocity_with_its_box(drives):
    config = drives_experiment(drives).config["DATA_CONFIG"]
    config["DATA_AUGMENTOR"]["AUG_CONFIG_LIST"][0] = {"NAME": "random_local_rotation", "LOCAL_ROT_ANGLE": 2}
    pipeline = Pipeline(config, ["car"], True)
    box = [[5, 3, 0, 4, 2, 1, 0.5, 8 * np.cos(0.5), 8 * np.sin(0.5)]]
    for seed in range(8):
        scene = Scene("", np.ones((1, 5), np.float32), np.array(box, np.float32), np.array(["car"]))
        _, _, _, length, _, _, heading, *velocity = pipeline(scene, np.random.default_rng(seed)).boxes[0]
        assert velocity == pytest.approx(2 * length * np.array([np.cos(heading), np.sin(heading)]), abs=1e-4)


def test_workers_get_large_arrays_by_name(copied, monkeypatch):
    whole = drives_experiment(copied).samples(True)
    monkeypatch.setattr(store, "_MAPPED_FROM", 200)
    mapped = drives_experiment(copied).samples(True)
    sent = io.BytesIO()
    ArrayPickler(sent).dump(mapped)
    received = pickle.loads(sent.getvalue())
    assert received.source.infos.boxes.filename == mapped.source.infos.boxes.filename
    expected = whole.load(Request(0, [0, 1])).batch
    batch = received.load(Request(0, [0, 1])).batch
    assert torch.equal(batch["points"], expected["points"])
    assert torch.equal(batch["gt_boxes"], expected["gt_boxes"])


def test_training_ends_in_a_submission_and_the_official_metric(drives, tmp_path):
    flags = "--cfg", TINY_DRIVES, "--output_dir", tmp_path, "--set", "DATA_CONFIG.DATA_PATH", drives
    result = pcdet("train", "--no_supervisor", "--device", "cpu", *flags)
    assert result.status == 0, result.output
    assert {"NDS", "mAP", "vel_err", "recall/rcnn_0.3"} <= json.loads((tmp_path / "metrics.json").read_text()).keys()
    [submission] = tmp_path.glob("eval/*/epoch_1/val/final_result/data/results_nusc.json")
    assert len(json.loads(submission.read_text())["results"]) == 4
    scan = next(drives.glob("*/samples/*/*.bin"))
    result = pcdet("predict", "--ckpt", tmp_path / "ckpt" / "best.pth", scan, "--out", tmp_path, "--device", "cpu")
    assert result.status == 0
    assert len(json.loads((tmp_path / f"{scan.name[:-8]}.json").read_text())["objects"][0]["velocity"]) == 2


def test_openpcdets_preparation_command(copied, tmp_path):
    (tmp_path / "data.yaml").write_text(
        f"_BASE_CONFIG_: cfgs/dataset_configs/nuscenes_dataset.yaml\nDATA_PATH: {copied}\nVERSION: other"
    )
    module = "pcdet.datasets.nuscenes.nuscenes_dataset"
    flags = ["--cfg_file", tmp_path / "data.yaml", "--version", "v1.0-trainval"]
    result = subprocess.run(
        [sys.executable, "-m", module, "--func", "create_nuscenes_infos", *flags],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0
    assert "Warning" not in result.stderr
    assert "train: 6 frames" in result.stdout


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sample", None, "the tables are missing"),
        ("ego_pose", "[]", "not a whole set"),
        ("scene", '[{"tok', "not valid JSON"),
    ],
)
def test_damaged_tables_are_named(copied, name, content, message):
    path = copied / "v1.0-trainval" / "v1.0-trainval" / f"{name}.json"
    path.unlink()
    if content:
        path.write_text(content)
    with pytest.raises(DataError, match=message):
        drives_experiment(copied).source(True)


def test_lyfts_tables_read_with_their_own_classes(shared):
    data = load_config("cfgs/dataset_configs/lyft_dataset.yaml", [("DATA_PATH", str(shared / "data" / "lyft"))])
    source = Experiment({"CLASS_NAMES": ["car"], "DATA_CONFIG": data}, ROOT).source(False)
    boxes, names = source.labels(0)
    assert len(source) == 1
    assert boxes.shape == (4, 7)
    assert set(names.tolist()) == {"car"}
    assert boxes[0, 3:6].tolist() == pytest.approx([4.495, 2.046, 1.849])


def test_scenes_without_any_scan_are_left_out_and_counted(copied, caplog):
    for scan in copied.rglob("scene-0001__*.bin"):
        scan.unlink()
    next(copied.rglob("samples/*/scene-0002__*.bin")).unlink()
    source = drives_experiment(copied).source(True)
    assert {source.scan_file(index).name[:10] for index in range(len(source))} == {"scene-0002"}
    assert "1 of 2 scenes" in caplog.text
    with pytest.raises(DataError, match="missing"):
        list(map(source.check_scan, range(len(source))))


def test_only_lyfts_scan_that_ends_three_values_into_a_point_is_trimmed(copied):
    lyft = drives_experiment(copied, DATA_CONFIG__DATASET="LyftDataset").source(True)
    nuscenes = drives_experiment(copied).source(True)
    whole = lyft.points(2)
    scan = lyft.scan_file(2)
    content = scan.read_bytes()

    scan.write_bytes(content + bytes(12))
    lyft.check_scan(2)
    np.testing.assert_array_equal(lyft.points(2), whole)
    with pytest.raises(DataError, match="cut off"):
        nuscenes.points(2)
    scan.write_bytes(content + bytes(8))
    with pytest.raises(DataError, match="cut off"):
        lyft.points(2)
