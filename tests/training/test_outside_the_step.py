"""Full disks, shortages in the loader, and deaths that no batch is to blame for."""

import errno
import io
import json
import runpy
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.faults import limit_file_size
from harness.runs import pcdet, same_tensors
from pcdet.cli import main
from pcdet.datasets.kitti import KittiSource
from pcdet.datasets.loading import frame_dataset
from pcdet.evaluation.evaluator import Evaluator
from pcdet.training import validation

needs_size_limit = pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")


@pytest.fixture
def disk():
    yield
    limit_file_size(None)


def failing(function, calls, error=MemoryError):
    """`function`, but for the calls with these numbers."""
    count = iter(range(10**9))

    def wrapper(*arguments):
        if next(count) in calls:
            raise error
        return function(*arguments)

    return wrapper


class FullStream(io.StringIO):
    def write(self, text):
        raise OSError(errno.ENOSPC, "No space left on device")


@needs_size_limit
def test_a_disk_that_is_full_for_a_while_loses_no_record(runner, clean_run, disk):
    plan = [{"kind": "fill_disk", "step": 1, "size": 100}, {"kind": "free_disk", "step": 10}]
    result = runner.train("--val_interval", 1, faults=plan, validate=True)
    assert (result.status, "Traceback" in result.output) == (0, False), result.output
    assert same_tensors(runner.weights(), clean_run.weights())
    assert {("failed_save", "retry"), ("failed_save", "skip"), ("failed_write", "retry")} == set(runner.actions())
    assert "Epoch 1/3" in next(runner.output.glob("train_*.log")).read_text()
    assert len(EventAccumulator(str(runner.output / "tensorboard")).Reload().Scalars("train/loss")) == 12


@needs_size_limit
def test_a_restart_on_a_full_disk_goes_on_and_the_summary_has_what_the_file_lacks(runner, clean_run, disk):
    runner.train(faults=[{"kind": "sigterm", "step": 2}])
    limit_file_size(100)
    result = runner.restart()
    limit_file_size(None)
    assert (result.status, "Epoch 3/3" in result.output, "free some disk space" in result.output) == (1, True, True)
    summary = result.output.partition("Incidents (")[2]
    assert "failed_save         stop" in summary
    assert "missing from that file" in summary
    assert runner.train().status == 0
    assert same_tensors(runner.weights(), clean_run.weights())


@needs_size_limit
def test_a_stop_that_could_not_save_says_where_the_run_will_go_on(runner, disk):
    result = runner.train(faults=[{"kind": "fill_disk", "step": 5}, {"kind": "sigterm", "step": 6}])
    assert "Stopped after 7 of 12 steps. The same command goes on from step 4." in result.output


@needs_size_limit
def test_a_run_that_diverges_on_a_full_disk_still_goes_back(runner, clean_run, disk):
    result = runner.train(faults=[{"kind": "fill_disk", "step": 1}, {"kind": "grow", "factor": 1e3, "step": 2}])
    limit_file_size(None)
    assert (result.status, "diverged" in result.output) == (1, True), result.output
    assert runner.train().status == 0
    assert same_tensors(runner.weights(), clean_run.weights())


@needs_size_limit
def test_a_kernel_is_cached_if_there_is_room_and_runs_if_there_is_none(tmp_path, disk):
    source = tmp_path / "doubling.py"
    source.write_text("from pcdet.jit import kernel\n@kernel\ndef double(x):\n    return 2 * x\n")
    limit_file_size(100)
    assert runpy.run_path(source, run_name=__name__)["double"](4) == 8
    limit_file_size(None)
    kernels = [runpy.run_path(source, run_name=__name__)["double"] for _ in range(2)]
    assert [(kernel(4), len(kernel.stats.cache_hits)) for kernel in kernels] == [(8, 0), (8, 1)]


def test_a_full_standard_output_ends_no_training_but_fails_a_command_that_prints_its_result(runner, monkeypatch):
    monkeypatch.setattr(sys, "stdout", FullStream())
    assert main(["train", "--no_supervisor", "--no_validation", *runner.arguments("--epochs", 1)]) == 0
    assert runner.actions() == [("failed_write", "retry")]
    assert main(["simulate", str(runner.folder / "scenes"), "--train", "1", "--val", "1"]) == 1


def test_a_passing_shortage_in_the_loader_changes_no_bit(runner, clean_run, monkeypatch):
    monkeypatch.setattr(frame_dataset.FrameDataset, "_process", failing(frame_dataset.FrameDataset._process, {5}))
    monkeypatch.setattr(frame_dataset, "join_frames", failing(frame_dataset.join_frames, {7}))
    assert runner.train().status == 0
    assert runner.actions() == [("out_of_memory", "retry")] * 2
    assert same_tensors(runner.weights(), clean_run.weights())


def test_a_lasting_shortage_in_the_loader_stops_the_run_and_loses_no_step(runner, clean_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(frame_dataset, "_PAUSES", [0])
        patch.setattr(
            frame_dataset.FrameDataset, "_process", failing(frame_dataset.FrameDataset._process, range(6, 999))
        )
        result = runner.train()
    assert (result.status, "free some memory" in result.output) == (1, True)
    assert runner.train().status == 0
    assert same_tensors(runner.weights(), clean_run.weights())


@pytest.mark.parametrize("evaluating", [False, True])
def test_a_broken_onednn_gets_a_new_process(runner, clean_run, evaluating):
    plan = [{"kind": "error", "message": "could not create a primitive", "evaluating": evaluating, "times": 1}]
    results = runner.supervise("--val_interval", 0, faults=plan, validate=True)
    assert [result.status for result in results] == [75, 0]
    assert same_tensors(runner.weights(), clean_run.weights())
    assert (runner.output / "metrics.json").read_text() == (clean_run.output / "metrics.json").read_text()


def test_a_validation_that_keeps_dying_does_not_hold_up_training(runner, clean_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "score", failing(Evaluator.score, range(999)))
        results = runner.supervise(validate=True)
    assert [result.status for result in results] == [75, 75, 75, 75, 1]
    assert [action for _, action in runner.actions()] == ["restart", "skip"] * 2
    assert "training is complete" in results[-1].output
    assert same_tensors(runner.weights(), clean_run.weights())
    assert runner.train().status == 0  # which is with --no_validation
    assert pcdet("test", *runner.arguments("--ckpt", runner.output / "ckpt" / "checkpoint_epoch_3.pth")).status == 0


def test_a_death_before_the_best_checkpoint_is_written_repeats_the_validation(runner, monkeypatch):
    monkeypatch.setattr(validation, "write_checkpoint", failing(validation.write_checkpoint, {0}))
    results = runner.supervise("--epochs", 2, validate=True)
    assert [result.status for result in results] == [75, 0]
    assert results[1].output.index("The best so far") < results[1].output.index("Epoch 2/2")


def test_a_shortage_in_preparation_is_tried_again_but_not_for_ever(runner, monkeypatch):
    monkeypatch.setattr(KittiSource, "points", failing(KittiSource.points, range(999)))
    results = runner.supervise()
    assert [result.status for result in results] == [75, 75, 75, 1]
    assert "before its first step" in results[-1].output
    assert all("MemoryError" in json.dumps(incident) for incident in runner.incidents())
