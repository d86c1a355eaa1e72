import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest

from harness.runs import SUPPORT, TRAIN, same_tensors, wait_until
from pcdet.models.layers import deduplicated_map

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SLOW = {"kind": "sleep", "seconds": 0.1}
EVERY_STEP = "--ckpt_save_time_interval", 0


def living(process):
    """The processes of its group."""
    members = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, group = path.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if int(group) == process.pid and state != "Z":
            members.append(int(path.parent.name))
    return members


def wait_for_a_save(runner):
    path = runner.output / "ckpt" / "latest_model.pth"

    def stamp():
        try:
            return path.stat().st_mtime_ns
        except FileNotFoundError:
            return None

    before = stamp()
    wait_until(lambda: stamp() not in (before, None))


def test_a_death_is_survived_with_the_same_bits(runner, clean_run):
    result = runner.run(faults=[{"kind": "kill", "step": 5, "times": 1}])
    assert result.status == 0, result.output
    assert runner.actions() == [("process_death", "restart")]
    assert same_tensors(runner.weights(), clean_run.weights())


@pytest.mark.long
def test_each_kind_of_death_is_survived_with_the_same_bits(runner, clean_run):
    plan = [
        {"kind": "segfault", "step": 2, "times": 1, "backward": True},
        {"kind": "kill", "step": 5, "times": 1},
        {"kind": "hang", "step": 9, "times": 1},
        {"kind": "exit", "evaluating": True, "times": 1},
    ]
    result = runner.run("--val_interval", 0, "--set", "OPTIMIZATION.GUARD.HANG_TIMEOUT", 15, faults=plan, validate=True)
    assert result.status == 0, result.output
    incidents = runner.incidents()
    assert [(incident["cause"], incident["step"]) for incident in incidents] == [
        ("process_death", 2),
        ("process_death", 5),
        ("hang", 9),
        ("process_death", 12),
    ]
    assert "Segmentation fault" in incidents[0]["detail"]
    assert "faults.py" in incidents[2]["stack"]
    assert same_tensors(runner.weights(), clean_run.weights())
    assert (runner.output / "metrics.json").exists()


@pytest.mark.long
def test_kills_at_arbitrary_moments_and_retries_give_the_same_bits_for_any_workers(runner, clean_run):
    retried = [{"kind": "error", "message": "once", "backward": True, "step": step, "times": 1} for step in (1, 6, 10)]
    moments = random.Random(0)
    for workers, kill in ((0, os.killpg), (1, os.kill)):  # the second leaves a child and a worker to notice
        process = runner.start(*EVERY_STEP, "--workers", workers, faults=[*retried, SLOW])
        wait_for_a_save(runner)
        time.sleep(moments.uniform(0, 0.3))
        kill(process.pid, signal.SIGKILL)
        process.wait()
        wait_until(lambda process=process: not living(process))
    assert not (runner.output / "ckpt" / "checkpoint_epoch_3.pth").exists()
    assert runner.train("--workers", 2, faults=retried).status == 0
    assert same_tensors(runner.weights(), clean_run.weights())


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)], ids=["Ctrl-C", "SIGTERM"]
)
def test_a_signal_saves_and_leaves_no_process(runner, clean_run, send, number):
    process = runner.start(
        "--workers", int(number == signal.SIGINT), "--logger_iter_interval", 1, faults=[SLOW | {"seconds": 0.3}]
    )
    wait_until(lambda: "step 1/12" in runner.printed(process))
    send(process.pid, number)
    result = runner.finish(process)
    assert (result.status, "Traceback" in result.output) == (128 + number, False), result.output
    wait_until(lambda: not living(process))
    assert "Resuming from" in runner.train().output
    assert same_tensors(runner.weights(), clean_run.weights())
    assert runner.incidents() == []


def test_an_ordinary_error_is_not_restarted_and_comes_last(runner):
    result = runner.run(faults=[{"kind": "bug", "step": 2}])
    assert result.status == 1
    assert result.output.splitlines()[-1] == "TypeError: a bug in the model"
    assert runner.actions() == [("bug", "stop")]
    assert runner.checkpoint("latest_model")["it"] == 2


@pytest.mark.long
def test_restarts_have_a_limit(runner):
    """The first process asks for its restart, and the second is killed."""
    lost_device = {"kind": "error", "message": "CUDA error: device-side assert triggered", "times": 1}
    result = runner.run("--max_restarts", 1, faults=[lost_device, {"kind": "kill"}])
    assert result.status == 1
    assert "its 1 restarts are used up" in result.output
    assert runner.actions() == [
        ("lost_device", "restart"),
        ("process_death", "restart"),
        ("process_death", "set_aside"),
    ]


@pytest.mark.long
def test_the_same_bits_where_the_2d_backbone_takes_the_cpus_shortcut(runner, monkeypatch):
    """With fine voxels most of the map is empty. Skips and a roll-back are part of both runs."""
    flags = "--set", "DATA_CONFIG.DATA_PROCESSOR.2.VOXEL_SIZE", "[0.125, 0.125, 0.16]"
    flags += "DATA_CONFIG.DATA_PROCESSOR.2.MAX_NUMBER_OF_VOXELS.train", 150, "MODEL.BACKBONE_2D.LAYER_NUMS", "[1, 1]"
    lasting = [{"kind": "spike", "frame": "000003"}]
    passing = [
        {"kind": "error", "message": "once", "backward": True, "step": 1, "times": 1},
        {"kind": "kill", "backward": True, "step": 2, "times": 1},
        {"kind": "oom", "backward": True, "step": 5, "times": 1},
        {"kind": "kill", "step": 7, "times": 1},
    ]
    result = runner.run(*flags, *EVERY_STEP, faults=[*passing, *lasting])
    assert result.status == 0, result.output
    assert runner.actions().count(("process_death", "restart")) == 2
    disturbed = runner.weights()

    shortcuts = []
    convolve = deduplicated_map._convolve
    monkeypatch.setattr(deduplicated_map, "_convolve", lambda *arguments: shortcuts.append(1) or convolve(*arguments))
    runner.move_on("undisturbed")
    assert runner.train(*flags, faults=lasting).status == 0
    assert len(shortcuts) >= 12
    assert runner.weights()["global_step"] == 9
    assert same_tensors(runner.weights(), disturbed)


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 1])
def test_a_signal_ends_the_wait_for_a_stalled_read(runner, clean_run, workers):
    process = runner.start("--workers", workers, "--plugin", SUPPORT / "deaths.py", env={"STALL_AT_READ": "9"})
    wait_until((runner.folder / "stalled").exists)
    wait_until(lambda: json.loads((runner.output / ".run" / "rank_0.json").read_text().split("\n")[0])["step"] == 4)
    process.terminate()
    result = runner.finish(process)
    assert (result.status, "Stopped after 4 of 12 steps" in result.output) == (143, True), result.output
    wait_until(lambda: not living(process))
    assert runner.train().status == 0
    assert same_tensors(runner.weights(), clean_run.weights())
    assert runner.incidents() == []


@pytest.mark.long
def test_a_stalled_worker_is_replaced_and_dies_with_its_parent(runner, clean_run):
    plan = [
        {"kind": "stall_worker", "step": 1, "times": 1},
        {"kind": "stall_worker", "step": 8, "times": 1},
        {"kind": "kill", "step": 8, "times": 1},
    ]
    process = runner.start("--workers", 1, "--set", "OPTIMIZATION.GUARD.HANG_TIMEOUT", 25, faults=plan)
    result = runner.finish(process)
    assert result.status == 0, result.output
    assert runner.actions() == [("hang", "restart"), ("process_death", "restart")]
    assert "loader worker" in runner.incidents()[0]["detail"]
    assert same_tensors(runner.weights(), clean_run.weights())
    wait_until(lambda: not living(process))


@pytest.mark.long
def test_deaths_in_preparation_are_on_record_and_end_in_a_diagnosis(runner):
    result = runner.run("--plugin", SUPPORT / "deaths.py", env={"DIE_IN_PREPARATION": "1"})
    assert (result.status, "died 3 times before its first step" in result.output) == (1, True), result.output
    assert [action for _, action in runner.actions()] == ["restart", "restart", "stop"]
    assert "while preparing the data" in runner.incidents()[0]["detail"]
    assert runner.train().status == 0


@pytest.mark.long
def test_a_closed_pipe_ends_nothing(runner, clean_run):
    command = "bash", "-c", 'set -o pipefail; "$@" 2>&1 | head -1', "-", *TRAIN
    assert runner.run("--logger_iter_interval", 1, command=command).status == 0
    assert set(runner.actions()) == {("failed_write", "retry")}
    assert "Epoch 3/3" in next(runner.output.glob("train_*.log")).read_text()
    assert same_tensors(runner.weights(), clean_run.weights())
