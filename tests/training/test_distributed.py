import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from harness.runs import PATIENCE, ROOT, SUPPORT, free_port, pcdet, same_tensors
from pcdet.errors import ConfigError
from pcdet.io.pickles import read_pickle
from pcdet.runtime.ranks import Placement

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tested on Linux only")


SCRIPTS = ROOT / "tools" / "scripts"
TWO_RANKS = "bash", SCRIPTS / "dist_train.sh", 2


def test_the_guarded_step_on_two_ranks():
    """The checks are in the program, because each takes both ranks."""
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    command = [sys.executable, *torchrun, SUPPORT / "two_ranks.py"]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("all checks passed") == 2


@pytest.mark.long
def test_faults_on_one_rank_hang_nobody_and_each_frame_is_evaluated_once(runner, kitti):
    runner.data = kitti
    (kitti / "training" / "velodyne" / "000002.bin").write_bytes(b"")
    (kitti / "ImageSets" / "val.txt").write_text("000008\n000009\n000010")
    plan = [
        {"kind": "error", "message": "once", "backward": True, "rank": 0, "step": 0, "times": 1},
        {"kind": "nan", "rank": 1, "step": 1},
        {"kind": "oom", "rank": 1, "step": 3, "frames_above": 1},
        {"kind": "kill", "rank": 1, "step": 4, "times": 1},
        {"kind": "bug", "rank": 1, "step": 7},
    ]
    result = runner.run(
        "--launcher", "pytorch", "--epochs", 3, "--val_interval", 0, faults=plan, validate=True, command=TWO_RANKS
    )
    assert result.status == 0, result.output
    seen = {(incident["rank"], incident["cause"], incident["action"]) for incident in runner.incidents()}
    assert {(0, "unknown", "retry"), (1, "non_finite", "skip"), (1, "process_death", "restart")} <= seen
    assert {"no_voxels", "out_of_memory"} <= {cause for _, cause, _ in seen}
    assert runner.weights()["global_step"] == 6

    sharded = {path.name: path.read_text() for path in runner.output.glob("eval/*/epoch_3/val/final_result/data/*")}
    assert json.loads((runner.output / "metrics.json").read_text())["frames/total"] == len(sharded) == 3
    assert all(text.count("\n") == 10 for text in sharded.values())

    # A bug on one rank ends both, and torchrun does not start them again.
    result = runner.run("--epochs", 5, faults=plan, command=TWO_RANKS)
    assert result.status == 1
    assert "TypeError: a bug in the model" in "".join(result.output.splitlines()[-4:]), result.output
    assert runner.actions().count(("bug", "stop")) == 1


@pytest.mark.long
def test_a_signal_to_one_rank_stops_all_in_good_order(runner):
    result = runner.run(faults=[{"kind": "sigterm", "rank": 1, "step": 2, "times": 1}], command=TWO_RANKS)
    assert (result.status, "Stopped after 3 of 6 steps" in result.output) == (143, True), result.output
    assert runner.restart().status == 0  # as when Slurm requeues it
    assert runner.incidents() == []


@pytest.mark.long
def test_the_limit_on_unreadable_frames_counts_all_ranks(runner, kitti):
    runner.data = kitti
    for frame in range(5):
        (kitti / "training" / "velodyne" / f"00000{frame}.bin").write_bytes(b"cut off")
    result = runner.run("--epochs", 1, command=TWO_RANKS)
    assert (result.status, "5 of 8 frames are unreadable" in result.output) == (1, True), result.output


@pytest.mark.long
def test_a_late_error_sets_aside_the_frames_of_its_own_rank_alone(runner):
    late = {"kind": "late_error", "message": "CUDA error: device-side assert triggered", "frame": "000003"}
    result = runner.run(faults=[late], command=TWO_RANKS)
    assert result.status == 0, result.output
    deaths = [incident for incident in runner.incidents() if incident["cause"] == "process_death"]
    assert [death["action"] for death in deaths] == ["restart", "set_aside"]
    assert all("000003" in death["frames"] for death in deaths)


@pytest.mark.long
def test_two_ranks_go_back_together_and_stop_together(runner):
    result = runner.run("--set", "OPTIMIZATION.LR", 1e4, command=TWO_RANKS)
    assert (result.status, "diverged again" in result.output) == (1, True), result.output
    assert [action for cause, action in runner.actions() if cause == "diverged"] == ["roll_back", "stop"]


@pytest.mark.long
def test_an_error_that_only_the_first_rank_meets_is_no_death(runner):
    (runner.output / "eval").mkdir(parents=True)
    (runner.output / "eval" / "eval_with_train").write_text("in the way")
    result = runner.run("--epochs", 1, validate=True, command=TWO_RANKS)
    assert (result.status, "cannot write the file" in result.output) == (1, True), result.output
    assert runner.train("--epochs", 1).status == 0
    assert runner.incidents() == []


@pytest.mark.usefixtures("clean_run")  # or compiling could pass for a hang
@pytest.mark.long
def test_the_slurm_script_on_two_nodes_restarts_a_rank_that_hangs(runner, tmp_path):
    """Stand-ins for srun and scontrol put both nodes on this machine."""
    programs = {
        "srun": 'while [[ $1 == --* ]]; do shift; done; "$@" & other=$!; "$@" && wait $other',
        "scontrol": "echo 127.0.0.1",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GPUS_PER_NODE": "1", "PORT": str(free_port())}
    result = runner.run(
        *("--set", "OPTIMIZATION.GUARD.HANG_TIMEOUT", 15),
        faults=[{"kind": "hang", "rank": 1, "step": 3, "times": 1}],
        command=("bash", SCRIPTS / "slurm_train.sh", "partition", "job", 2),
        env=env | {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "here"},
    )
    assert result.status == 0, result.output
    assert [(incident["rank"], incident["cause"]) for incident in runner.incidents()][:1] == [(1, "hang")]
    assert runner.weights()["global_step"] == 6


@pytest.mark.long
def test_sharded_testing_gives_the_results_of_one_process(runner, clean_run):
    arguments = "--ckpt", clean_run.output / "ckpt" / "checkpoint_epoch_3.pth", "--batch_size"
    result = runner.run(*arguments, 2, validate=True, command=("bash", SCRIPTS / "dist_test.sh", 2))
    assert result.status == 0, result.output
    assert pcdet("test", *runner.arguments(*arguments, 1, "--eval_tag", "alone")).status == 0
    sharded, alone = (runner.output / "eval" / "epoch_3" / "val" / tag / "result.pkl" for tag in ("default", "alone"))
    np.testing.assert_equal(read_pickle(sharded), read_pickle(alone))


@pytest.mark.long
def test_slurm_tasks_with_synchronised_batch_norm_equal_one_process(runner, tmp_path):
    """With plain gradient descent, which does not blow up rounding errors as Adam's first steps do."""
    arguments = "--epochs", 1, "--batch_size", 8, "--set", "OPTIMIZATION.OPTIMIZER", "sgd"
    slurm = {"SLURM_NTASKS": "2", "SLURM_LOCALID": "0", "MASTER_ADDR": "127.0.0.1"}
    flags = "--launcher", "slurm", "--tcp_port", free_port(), "--sync_bn"
    tasks = [runner.start(*flags, *arguments, env=slurm | {"SLURM_PROCID": rank}) for rank in "01"]
    assert [runner.finish(task).status for task in tasks] == [0, 0], runner.printed(tasks[0])
    together = runner.weights("checkpoint_epoch_1")
    runner.output = tmp_path / "alone"
    runner.train(*arguments)
    alone = runner.weights("checkpoint_epoch_1")
    assert not same_tensors(together, alone)
    torch.testing.assert_close(together, alone, atol=2e-5, rtol=1e-4)


def test_a_launcher_that_did_not_start_the_process_is_refused():
    with pytest.raises(ConfigError, match="torchrun did not start this process"):
        Placement.find("pytorch", None, 18888)
