"""The checks on a data set from outside, and on a detector that has neither voxels nor a dense head."""

import numpy as np
import pytest
from torch import nn

from pcdet.checks.findings import examine
from pcdet.checks.survey import survey_split
from pcdet.datasets import Pipeline, Source

DATA_CONFIG = {
    "DATASET": "Cubes",
    "DATA_PATH": ".",
    "POINT_CLOUD_RANGE": [0, -8, -2, 16, 8, 2],
    "DATA_PROCESSOR": [{"NAME": "transform_points_to_voxels_placeholder", "VOXEL_SIZE": [1, 1, 4]}],
}
CENTRES = np.array([[2, 0, 0], [6, 0, 0], [10, 0, 0], [14, 0, 0]], np.float32)


class Cubes(Source):
    """Four cubes in each of four frames, whose names are the same in both splits."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.frame_ids = ["0", "1", "2", "3"]
        self.scans = {}
        for index in range(4):
            rng = np.random.default_rng([self.training, index])
            xyz = CENTRES.repeat(50, axis=0) + rng.uniform(-0.5, 0.5, (200, 3))
            self.scans[index] = np.column_stack([xyz, rng.random(200)]).astype(np.float32)
        self.names = np.full(4, "cube")

    def points(self, index, rng=None):
        return self.scans[index]

    def labels(self, index):
        return np.hstack([CENTRES, np.tile(np.float32([1, 1, 1, 0]), (4, 1))]), self.names


@pytest.fixture
def pipeline():
    return Pipeline(DATA_CONFIG, ["cube"], True, Cubes)


@pytest.fixture
def splits(pipeline, tmp_path):
    return [Cubes(pipeline.settings, tmp_path, training, ["cube"]) for training in (True, False)]


def problems(splits, pipeline):
    findings = examine([survey_split(source, pipeline) for source in splits], nn.Identity())
    return {finding.kind: list(finding.frames) for finding in findings if finding.serious}


def test_sound_data_raises_no_alarm(splits, pipeline):
    assert problems(splits, pipeline) == {}


def test_a_training_frame_is_not_hidden_by_a_test_frame_of_the_same_name(splits, pipeline):
    train, _ = splits
    train.scans[1][0, 3] = 4294967295
    train.scans[2][:, 1] += 5
    assert problems(splits, pipeline) == {"extreme_values": ["1"], "boxes_without_points": ["2"]}


def test_a_name_that_is_no_class_is_a_problem_unless_the_data_set_is_curated(splits, pipeline, monkeypatch):
    train, _ = splits
    train.names = np.array(["cube", "cube", "cube", "pyramid"])
    assert problems(splits, pipeline) == {"unknown_names": []}
    monkeypatch.setattr(Cubes, "curated", True)
    assert problems(splits, pipeline) == {}
