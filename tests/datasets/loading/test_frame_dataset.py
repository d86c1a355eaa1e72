import multiprocessing
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.runs import tiny_experiment
from pcdet.datasets.loading.frame_dataset import MAX_DRAWS, Request
from pcdet.datasets.loading.workers import load_batches
from pcdet.runtime.incidents import Cause
from pcdet.training.step_schedule import StepSchedule

NO_GT_SAMPLING = {"DATA_CONFIG__DATA_AUGMENTOR__DISABLE_AUG_LIST": "[gt_sampling]"}


def same(a, b):
    return all(torch.equal(a[key], b[key]) for key in ("points", "voxels", "voxel_coords", "gt_boxes"))


def test_a_sample_depends_on_seed_epoch_and_position_alone(scenes):
    def load(seed, epoch, before=()):
        samples = tiny_experiment(scenes).samples(True, seed)
        samples.load(Request(0, before))
        return samples.load(Request(epoch, [3])).batch

    assert same(load(1, 2), load(1, 2, before=[0, 1, 3]))
    assert not same(load(1, 2), load(1, 3))
    assert not same(load(1, 2), load(2, 2))


def test_each_epoch_has_every_frame_in_a_new_order(scenes):
    samples = tiny_experiment(scenes).samples(True)
    first, second = (samples.load(Request(epoch, range(8))).batch["frame_id"] for epoch in (0, 1))
    assert first != second
    assert sorted(first) == sorted(second) == samples.source.frame_ids


@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 4))
def test_the_ranks_share_each_epoch(frames, batch_size, ranks):
    epochs = StepSchedule(2, frames, batch_size, ranks)
    steps = range(epochs.steps_per_epoch, 2 * epochs.steps_per_epoch)
    requests = [epochs.request(step, rank) for step in steps for rank in range(ranks)]
    positions = sorted(position for request in requests for position in request.positions)
    assert positions == list(range(frames + -frames % ranks))
    assert all(request.epoch == 1 and 0 < len(request.positions) <= batch_size for request in requests)
    assert [epochs.step_at(*epochs.place(step)) for step in steps] == list(steps)


def test_a_dead_worker_costs_no_batch(scenes):
    samples = tiny_experiment(scenes).samples(True)
    requests = [Request(epoch, range(8)) for epoch in range(5)]
    batches = load_batches(samples, requests, workers=1)
    loaded = [next(batches)]
    [worker] = multiprocessing.active_children()
    time.sleep(0.01)  # often while it sends a batch, which is larger than a pipe holds
    worker.kill()
    loaded += batches
    assert [incident.cause for answer in loaded for incident in answer.incidents] == [Cause.WORKER_DEATH]
    for answer, request in zip(loaded, requests, strict=True):
        assert same(answer.batch, samples.load(request).batch)


def test_a_workers_error_is_raised_with_its_traceback_and_ends_the_workers(scenes):
    batches = load_batches(tiny_experiment(scenes).samples(False), [Request(0, [99])], workers=1)
    with pytest.raises(RuntimeError, match=r"(?s)frame_dataset\.py.*IndexError"):
        next(batches)
    assert multiprocessing.active_children() == []


def test_non_finite_points_are_removed_first(kitti):
    def load():
        return tiny_experiment(kitti, **NO_GT_SAMPLING).samples(True).load(Request(0, range(8)))

    clean = load()
    with (kitti / "training" / "velodyne" / "000000.bin").open("ab") as file:
        np.float32([[np.nan, 0, 0, 0], [9, np.inf, 0, 0], [9, 0, -1, np.nan]]).tofile(file)
    dirty = load()
    assert same(clean.batch, dirty.batch)
    assert [(incident.cause, incident.frames, incident.detail[:4]) for incident in dirty.incidents] == [
        ("non_finite_points", ["000000"], "3 of")
    ]


@pytest.mark.parametrize("negatives", [False, True])
def test_frames_without_boxes(kitti, negatives):
    for path in (kitti / "training" / "label_2").iterdir():
        path.write_text("")
    loaded = tiny_experiment(kitti, DATA_CONFIG__TRAIN_ON_NEGATIVES=negatives).samples(True).load(Request(0, [0]))
    assert loaded.batch["gt_boxes"].shape == (1, 0, 8)
    assert len(loaded.incidents) == (0 if negatives else MAX_DRAWS - 1)


def test_only_the_used_features_reach_the_voxels(scenes):
    experiment = tiny_experiment(scenes, DATA_CONFIG__POINT_FEATURE_ENCODING__used_feature_list="[x, y, z]")
    batch = experiment.samples(True).load(Request(0, [0])).batch
    assert batch["voxels"].shape[2] == 3
    assert experiment.build_model()(batch)[0]["loss"].isfinite()
