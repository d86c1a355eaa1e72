"""A data set from outside needs only its frame ids, points and labels."""

import json
import pickle
import threading

import numpy as np
import pytest
import shapely

from harness.archive_dataset import ArchiveSource
from harness.geometry import polygon
from harness.runs import TINY, drives_experiment, pcdet, tiny_experiment
from pcdet.config.settings import UnknownKeyWarning
from pcdet.datasets import build_dataloader
from pcdet.datasets.cache.store import files_under
from pcdet.datasets.kitti import KittiSource
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.datasets.nuscenes.source import LyftSource, NuScenesSource
from pcdet.errors import ConfigError

RANGE = [0, -20, -3, 32, 20, 1]  # it holds every label
CONFIG = f"""
_BASE_CONFIG_: {TINY}
DATA_CONFIG:
  DATASET: ArchiveDataset
  DATA_PATH: archived
  POINT_CLOUD_RANGE: {RANGE}
  FOV_POINTS_ONLY: null
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST: [{{NAME: gt_sampling, SAMPLE_GROUPS: {{Car: 20}}}}]
"""


class Archive:
    """The simulated KITTI frames in one file, with a config for them."""

    def __init__(self, scenes, folder):
        self.root = folder / "archived"
        self.root.mkdir()
        self.config = folder / "archive.yaml"
        self.config.write_text(CONFIG)
        self.arrays = {}
        for training in (True, False):
            kitti = tiny_experiment(scenes).source(training)
            self.arrays[kitti.split] = np.array(kitti.frame_ids)
            for index, frame_id in enumerate(kitti.frame_ids):
                scene = kitti.load(index)
                self.arrays[f"{frame_id}/points"] = scene.points
                self.arrays[f"{frame_id}/boxes"] = scene.boxes
                self.arrays[f"{frame_id}/names"] = scene.names
        self.save()

    def save(self):
        np.savez(self.root / "frames.npz", **self.arrays)

    def experiment(self, **overrides):
        return tiny_experiment(self.root, self.config, **overrides)

    def source(self):
        return self.experiment().source(True)

    def command(self, name, *flags):
        return pcdet(name, "--cfg", self.config, *flags)


@pytest.fixture
def archive(scenes, tmp_path):
    return Archive(scenes, tmp_path)


def test_the_commands_work_on_it(archive, tmp_path):
    run = tmp_path / "run"
    commands = [
        ("prepare",),
        ("check", "--output_dir", run),
        ("train", "--output_dir", run, "--no_supervisor", "--device", "cpu", "--epochs", 1),
        ("test", "--output_dir", run, "--ckpt", run / "ckpt" / "best.pth", "--device", "cpu"),
        ("show", "--count", 1, "--out", tmp_path / "pictures"),
    ]
    for command in commands:
        result = archive.command(*command)
        assert result.status == 0, result.output
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["frames/total"] == 4
    assert metrics["frames/empty_or_failed"] == 0
    assert "mAP" in metrics
    assert list((tmp_path / "pictures").glob("*.png"))
    assert [path.name for path in archive.root.iterdir()] == ["frames.npz"]


def test_it_gives_the_batches_of_the_data_set_that_it_copies(archive, scenes):
    request = Request(0, range(4))
    copied = archive.experiment().samples(False).load(request).batch
    original = tiny_experiment(scenes, DATA_CONFIG__POINT_CLOUD_RANGE=RANGE).samples(False).load(request).batch
    for key in ("points", "voxels", "gt_boxes"):
        np.testing.assert_array_equal(copied[key], original[key])


def test_its_database_has_each_objects_points(archive):
    database = archive.source().object_database([])
    points = archive.arrays["000000/points"]
    for row, box in enumerate(archive.arrays["000000/boxes"]):
        footprint = polygon(box + np.array([0, 0, 0, 0.02, 0.02, 0, 0]))
        inside = shapely.contains_xy(footprint, *points.T[:2]) & (abs(points[:, 2] - box[2]) <= box[5] / 2)
        np.testing.assert_allclose(database.points(np.array([row]), box[None, :3]), points[inside], atol=1e-5)


@pytest.mark.parametrize("velocities", [0, 2])
def test_objects_are_sampled_in_a_workers_copy_too(archive, velocities):
    for key in archive.arrays:
        if key.endswith("boxes"):
            archive.arrays[key] = np.pad(archive.arrays[key], ((0, 0), (0, velocities)), constant_values=3)
    archive.save()
    samples = pickle.loads(pickle.dumps(archive.experiment().samples(True)))
    batch = samples.load(Request(0, [0])).batch
    [frame_id] = batch["frame_id"]
    [boxes] = batch["gt_boxes"]
    assert len(boxes) > len(archive.arrays[f"{frame_id}/boxes"])
    assert boxes[:, 7:-1].tolist() == [[3] * velocities] * len(boxes)


def test_its_database_is_made_again_only_when_something_changed(archive, tmp_path, monkeypatch):
    first = archive.source().object_database([])
    assert archive.source().object_database([]).files == first.files

    archive.arrays["000000/points"] = archive.arrays["000000/points"][:0]
    archive.save()
    objects_in_frame = len(archive.arrays["000000/boxes"])
    assert first.counts[:objects_in_frame].any()
    assert not archive.source().object_database([]).counts[:objects_in_frame].any()

    stored_labels = ArchiveSource.labels

    def labels_from_elsewhere(self, index):
        boxes, names = stored_labels(self, index)
        return boxes, np.full(len(names), "Bus")

    monkeypatch.setattr(ArchiveSource, "labels", labels_from_elsewhere)
    assert set(archive.source().object_database([]).names) == {"Bus"}


def test_a_database_that_it_would_not_read_is_refused(archive):
    with pytest.raises(ConfigError, match="remove DB_INFO_PATH"):
        archive.source().object_database(["mine.pkl"])


def test_the_files_of_a_folder_are_found_through_links(tmp_path):
    for name in ("data/a", "data/.hidden", "data/pcdet_prepared/b", "disk/c"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    root = tmp_path / "data"
    (root / "linked").symlink_to(tmp_path / "disk")
    (root / "loop").symlink_to(root)
    assert files_under(root) == [root / "a", root / "linked" / "c"]


def test_frames_are_read_on_one_thread_unless_it_allows_more(archive, monkeypatch):
    def threads_used():
        return set(archive.source().map_frames(lambda _: threading.get_ident(), range(8), "Reading"))

    assert threads_used() == {threading.get_ident()}
    monkeypatch.setattr(ArchiveSource, "thread_safe", True)
    assert threading.get_ident() not in threads_used()


def test_load_drops_and_counts_points_that_are_not_finite(archive):
    points = [[1, 2, 3, 0], [np.nan, 2, 3, 0], [4, 5, 6, 1], [1, 2, 3, np.inf]]
    archive.arrays["000000/points"] = np.array(points, np.float32)
    archive.save()
    reports = []
    scene = archive.source().load(0, on_read=reports.append)
    assert scene.points.tolist() == [[1, 2, 3, 0], [4, 5, 6, 1]]
    assert [(counts.stored, counts.finite) for counts in reports] == [(4, 2)]


def test_prepare_names_a_frame_that_cannot_be_read(archive):
    del archive.arrays["000003/points"]
    archive.save()
    result = archive.command("prepare")
    assert result.status != 0
    assert "000003/points is missing" in result.output


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("points", lambda points: points.astype(float), r"ArchiveSource.points gave float64 \[\d+, 4\]"),
        ("points", lambda points: points[:, :3], r"return float32 \[N, 4\]"),
        ("boxes", lambda boxes: boxes[:, :6], r"ArchiveSource.labels gave float32 \[\d+, 6\]"),
    ],
)
def test_wrong_arrays_are_blamed_on_the_class(archive, key, spoil, message):
    archive.arrays[f"000000/{key}"] = spoil(archive.arrays[f"000000/{key}"])
    archive.save()
    with pytest.raises(ConfigError, match=message):
        archive.source().load(0)


@pytest.mark.parametrize(
    "command", [["check"], ["train", "--no_supervisor", "--device", "cpu"]], ids=["check", "train"]
)
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ((np.array([], np.float32), np.array([], str)), "float32 [0] as the boxes"),
        ((np.ones((1, 7), np.float32), ["Car"]), "a list as the names"),
        ((np.ones((2, 7), np.float32), np.array(["Car"])), "<U3 [1] as the names"),
    ],
)
def test_commands_blame_wrong_labels_on_the_class(archive, tmp_path, monkeypatch, command, labels, message):
    monkeypatch.setattr(ArchiveSource, "labels", lambda self, index: labels)
    result = archive.command(*command, "--output_dir", tmp_path / "run")
    assert result.status == 1
    assert f"ArchiveSource.labels gave {message} of frame 000000" in result.output


def test_an_openpcdet_script_can_load_it(archive):
    config = archive.experiment().config
    dataset, loader, _ = build_dataloader(config["DATA_CONFIG"], ["Car"], 3, dist=False, workers=0, training=False)
    assert len(dataset) == 4
    assert [name for batch in loader for name in batch["frame_id"]] == archive.arrays["val"].tolist()


@pytest.mark.parametrize("key", ["SCANS", "LABELS", "MAP_CLASS_TO_KITTI"])
def test_the_keys_of_custom_data_are_unknown_to_it(archive, key):
    with pytest.warns(UnknownKeyWarning, match=key):
        archive.experiment(**{f"DATA_CONFIG__{key}": "{DEGREES: true}"})


@pytest.mark.parametrize(
    ("base", "benchmark"), [(KittiSource, "kitti"), (NuScenesSource, "nuscenes"), (LyftSource, "lidar")]
)
def test_a_subclass_keeps_the_benchmark(base, benchmark):
    class Derived(base):
        pass

    assert Derived.benchmark == benchmark


@pytest.mark.parametrize("data", ["kitti", "nuscenes", "custom"])
def test_a_subclass_samples_objects_as_it_reads_them(scenes, drives, data):
    experiments = {
        "kitti": tiny_experiment(scenes),
        "nuscenes": drives_experiment(drives),
        "custom": tiny_experiment(scenes, DATA_CONFIG__DATASET="CustomDataset"),
    }
    plain = experiments[data].source(True)

    class Bright(type(plain)):
        def points(self, index, rng=None):
            points = super().points(index, rng).copy()
            points[:, 3] = 7
            return points

    def intensities(source):
        database = source.object_database([])
        rows = np.arange(len(database.names))
        return set(database.points(rows, database.boxes[:, :3])[:, 3].tolist())

    assert intensities(plain) != {7}
    assert intensities(Bright(plain.settings, plain.root, True, plain.class_names)) == {7}
