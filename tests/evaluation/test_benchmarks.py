"""Data sets and benchmarks from outside, added through public names."""

import json

import numpy as np
import pytest
import torch

from harness.runs import TINY_DRIVES, pcdet
from pcdet.config import Settings
from pcdet.datasets import Source, register_dataset
from pcdet.datasets.kitti import KittiSource
from pcdet.datasets.nuscenes import NuScenesSource
from pcdet.datasets.source import SOURCES
from pcdet.errors import ConfigError
from pcdet.evaluation import Scorer, Scores, register_benchmark
from pcdet.evaluation.scorer import BENCHMARKS


@pytest.fixture(autouse=True)
def registrations_are_undone(monkeypatch):
    """The benchmarks that ship register when they are first needed, which must not be in a copy."""
    import pcdet.evaluation.benchmarks  # noqa: F401

    for registry in (SOURCES, BENCHMARKS):
        monkeypatch.setattr(registry, "classes", dict(registry.classes))


@pytest.fixture(autouse=True)
def no_previews(monkeypatch):
    """They take longer than the training."""
    monkeypatch.setattr("pcdet.evaluation.evaluator.draw_views", lambda *_: None)


def train_on(runner, source_class, *overrides, epochs=1):
    register_dataset()(source_class)
    overrides = "DATA_CONFIG.DATASET", source_class.__name__, *overrides
    return runner.train("--epochs", epochs, "--val_interval", 1, "--set", *overrides, validate=True)


def read_metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


class DimmedKitti(KittiSource):
    def points(self, index, rng=None):
        return super().points(index, rng) * np.float32([1, 1, 1, 0.5])


def test_a_subclass_of_kitti_keeps_the_official_metric(runner):
    result = train_on(runner, DimmedKitti)
    assert result.status == 0, result.output
    assert "Car_3d/moderate_R40" in read_metrics(runner.output)
    assert "The best so far (mean moderate 3D AP" in result.output
    assert len(list(runner.output.glob("eval/*/*/val/final_result/data/*.txt"))) == 4


def test_a_subclass_of_nuscenes_keeps_the_official_metric(drives, tmp_path):
    @register_dataset()
    class MyDrives(NuScenesSource):
        pass

    flags = "--cfg", TINY_DRIVES, "--device", "cpu", "--output_dir", tmp_path
    overrides = "DATA_CONFIG.DATA_PATH", drives, "DATA_CONFIG.DATASET", "MyDrives"
    result = pcdet("train", "--no_supervisor", *flags, "--set", *overrides)
    assert result.status == 0, result.output
    assert "NDS" in read_metrics(tmp_path)
    assert "The best so far (NDS" in result.output
    assert len(list(tmp_path.glob("eval/*/*/val/final_result/data/results_nusc.json"))) == 1


def test_the_config_can_ask_for_the_lidar_metric_instead(runner):
    result = train_on(runner, DimmedKitti, "MODEL.POST_PROCESSING.EVAL_METRIC", "lidar")
    assert result.status == 0, result.output
    metrics = read_metrics(runner.output)
    assert "Car/AP_bev" in metrics
    assert "Car_3d/moderate_R40" not in metrics


class GradesSettings(Settings):
    grades: tuple[float, ...]


class ScriptedScorer(Scorer):
    """Gives each validation the next of EVALUATION.GRADES, as a numpy number."""

    Settings = GradesSettings
    headline_name = "grade"

    def __init__(self, source, settings):
        super().__init__(source, settings)
        self.grades = iter(np.float32(settings.grades))

    def score(self, detections, folder):
        num_cars = sum((frame.names == "Car").sum() for frame in detections)
        return Scores({"grade": next(self.grades), "cars": num_cars, "Car/score_threshold": 0.75}, "the grades' table")

    def submit(self, detections, folder):
        folder.mkdir(parents=True)
        (folder / "counts.json").write_text(json.dumps([len(frame) for frame in detections]))

    @classmethod
    def score_files(cls, labels, predictions, split, classes):
        num_cars = np.sum(json.loads(predictions.read_text()))
        return Scores({"cars": num_cars}, f"{num_cars} cars")


def test_a_benchmark_from_outside_scores_a_run_and_picks_the_best_checkpoint(runner):
    register_benchmark("scripted")(ScriptedScorer)

    class GradedKitti(KittiSource):
        benchmark = "scripted"

    result = train_on(runner, GradedKitti, "EVALUATION.GRADES", "[1, 3, 2]", epochs=3)
    assert result.status == 0, result.output
    assert "the grades' table" in result.output
    metrics = read_metrics(runner.output)
    assert metrics["grade"] == 2
    assert metrics["cars"] == 4 * 10  # the frames, and the config's NMS_POST_MAXSIZE

    best = runner.checkpoint("best")
    assert best["epoch"] == 2
    assert best["score"] == 3
    assert best["thresholds"] == {"Car": 0.75}
    torch.testing.assert_close(best["model_state"], runner.weights("checkpoint_epoch_2"), rtol=0, atol=0)

    [submission] = runner.output.glob("eval/*/epoch_3/val/final_result/data/counts.json")
    flags = "--labels", runner.data, "--predictions", submission, "--json", runner.folder / "metrics.json"
    assert pcdet("evaluate", "--metric", "scripted", *flags) == (0, "40 cars\n")
    assert read_metrics(runner.folder) == {"cars": 40}


class Misspelt(KittiSource):
    benchmark = "kiti"


class WithoutCameras(Source):
    """KITTI's frames through the bare interface."""

    Settings = KittiSource.Settings
    benchmark = "kitti"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.kitti = KittiSource(*arguments)
        self.frame_ids = self.kitti.frame_ids

    def points(self, index, rng=None):
        return self.kitti.points(index, rng)

    def labels(self, index):
        return self.kitti.labels(index)

    def object_database(self, files):
        return self.kitti.object_database(files)


class Shortened(KittiSource):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.frame_ids = self.frame_ids[:3]


@pytest.mark.parametrize(
    ("source_class", "overrides", "message"),
    [
        (Misspelt, (), "Misspelt.benchmark: no benchmark is named kiti (did you mean kitti?)"),
        (WithoutCameras, (), "derive WithoutCameras from KittiSource"),
        (Shortened, (), "Shortened has 3 frames, but the cameras of 4"),
        (DimmedKitti, ("EVALUATION.IOU_BEV", 0.7), "EVALUATION does not apply to a benchmark's official metric"),
    ],
)
def test_a_benchmark_that_cannot_score_the_data_is_refused_before_training(runner, source_class, overrides, message):
    result = train_on(runner, source_class, *overrides)
    assert result.status == 1
    assert message in result.output
    assert not list(runner.output.rglob("*.pth"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric", "nuscene"], "--metric: no benchmark is named nuscene (did you mean nuscenes?)"),
        (["--metric", "plain"], "has no format for result files"),
        (["--metric", "kitti", "--report", "a.html"], "--report is for --metric lidar"),
        (["--metric", "nuscenes", "--classes", "car"], "leave out --classes"),
    ],
)
def test_result_files_need_a_benchmark_that_can_read_them(tmp_path, flags, message):
    register_benchmark("plain")(type("Plain", (Scorer,), {"headline_name": "AP"}))
    result = pcdet("evaluate", "--labels", tmp_path, "--predictions", tmp_path, *flags)
    assert result.status == 1
    assert message in result.output


def test_a_benchmark_needs_a_free_name_and_a_headline():
    class Headless(Scorer):
        def score(self, detections, folder):
            return Scores({"AP": 1}, "")

    with pytest.raises(ConfigError, match="a benchmark named kitti exists already"):
        register_benchmark("kitti")(ScriptedScorer)
    with pytest.raises(ConfigError, match="Headless has no headline_name"):
        register_benchmark("headless")(Headless)

    Headless.headline_name = "mAP"
    with pytest.raises(LookupError, match="is 'mAP', but the metrics are AP"):
        Headless(source=None, settings=None).headline({"AP": 1})
