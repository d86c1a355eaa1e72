import contextlib
import pickle
import sys

import numpy as np
import pytest
import torch

from harness.faults import limit_file_size
from harness.runs import tiny_experiment
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.datasets.loading.shared_buffer import SharedBuffer
from pcdet.datasets.loading.workers import load_batches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the arrays go through the pipe here")


@pytest.fixture
def buffer():
    with contextlib.closing(SharedBuffer.create()) as buffer:
        yield buffer


def frame_of(rows):
    points = np.random.default_rng(rows).random((rows, 5), np.float32)
    return {"frame_id": "007", "points": points[:, ::2], "voxel_num_points": np.arange(rows, dtype=np.int8)}


def test_frames_come_back_as_they_were_while_the_buffer_grows(buffer):
    for sizes in ([3, 0, 5], [20_000, 1], [7]):
        buffer.start_batch()
        messages = [pickle.dumps(buffer.stow(frame_of(rows))) for rows in sizes]
        assert max(map(len, messages)) < 1000
        for rows, message in zip(sizes, messages, strict=True):
            np.testing.assert_equal(buffer.fetch(pickle.loads(message)), frame_of(rows))


@pytest.mark.parametrize("limit", [0, 5000])
def test_what_does_not_fit_stays_in_the_frame(buffer, limit):
    limit_file_size(limit)
    try:
        stowed = buffer.stow(frame_of(1000))
    finally:
        limit_file_size(None)
    np.testing.assert_equal(buffer.fetch(stowed), frame_of(1000))


def test_a_batch_outlasts_the_next_ones_and_the_workers(scenes):
    experiment = tiny_experiment(scenes)
    samples = experiment.samples(training=True).for_model(experiment.build_model())
    requests = [Request(0, positions) for positions in ([0], [1, 2, 3], [4, 5])]
    for loaded in list(load_batches(samples, requests, workers=1)):
        expected = samples.load(loaded.request).batch
        assert loaded.batch.pop("frame_id") == expected.pop("frame_id")
        torch.testing.assert_close(loaded.batch, expected, rtol=0, atol=0)


def test_without_such_a_file_the_arrays_go_through_the_pipe(scenes, monkeypatch):
    monkeypatch.setattr("pcdet.datasets.loading.shared_buffer._anonymous_file", lambda: None)
    samples = tiny_experiment(scenes).samples(training=True)
    [loaded] = load_batches(samples, [Request(0, [0, 1])], workers=1)
    assert torch.equal(loaded.batch["voxels"], samples.load(loaded.request).batch["voxels"])
