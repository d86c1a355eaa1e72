import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support.runs import same_tensors, wait_until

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
        members += [int(path.parent.name)] * (int(group) == process.pid and state != "Z")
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
    assert [(own["cause"], own["step"]) for own in incidents] == [
        ("process_death", 2),
        ("process_death", 5),
        ("hang", 9),
        ("process_death", 12),
    ]
    assert "Segmentation fault" in incidents[0]["detail"]
    assert "faults.py" in incidents[2]["stack"]
    assert same_tensors(runner.weights(), clean_run.weights())
    assert (runner.output / "metrics.json").exists()


def test_kills_at_arbitrary_moments_and_retries_give_the_same_bits_for_any_workers(runner, clean_run):
    retried = [{"kind": "error", "message": "once", "backward": True, "step": step, "times": 1} for step in (1, 6, 10)]
    moments = random.Random(0)
    for workers, everyone in ((0, True), (1, False)):  # the second leaves a child and a worker to notice
        process = runner.start(*EVERY_STEP, "--workers", workers, faults=[*retried, SLOW])
        wait_for_a_save(runner)
        time.sleep(moments.uniform(0, 0.3))
        (os.killpg if everyone else os.kill)(process.pid, signal.SIGKILL)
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


def test_restarts_have_a_limit(runner):
    result = runner.run("--max_restarts", 1, faults=[{"kind": "kill"}])
    assert result.status == 1
    assert "its 1 restarts are used up" in result.output
