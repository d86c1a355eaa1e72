import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.measure import Figure, Runs, alternate, check_equal
from benchmarks.speed.training import count_operations
from harness.runs import ROOT, TINY, tiny_batch, tiny_experiment
from pcdet.ops import use_backend


def test_peers_take_turns_and_the_first_round_does_not_count():
    calls = []
    times = alternate({name: lambda name=name: calls.append(name) for name in "ab"}, rounds=2)
    assert "".join(calls) == "ababab"
    assert [len(runs) for runs in times.values()] == [2, 2]


def test_a_bar_is_judged_by_the_median_of_each_rounds_ratio():
    speed = Runs([2, 30, 4]) / Runs([1, 10, 4])
    assert str(Figure("Speed", speed, "x", at_least=2)) == "| Speed | 2.00 (1.00-3.00) x | at least 2 |  |"
    assert str(Figure("Speed", speed, "x", at_most=1.9)) == "| Speed | 2.00 (1.00-3.00) x | at most 1.9: MISSED |  |"
    assert not Figure("", speed, "", at_least=2.1).met
    assert not Figure("", speed, "", at_most=1.9).met
    assert Figure("", speed, "").met


@pytest.mark.parametrize("other", [[1, 2.1], [1, float("nan")], [1, 2, 0.0]])
def test_peers_that_disagree_are_not_timed(other):
    with pytest.raises(SystemExit, match="the outputs differ"):
        check_equal("the outputs", [torch.tensor(other)], [torch.tensor([1, 2.0])], 1e-3)


@pytest.mark.parametrize(
    ("command", "expected"),
    [(["guard_cost", "--steps", "2"], "the guard costs"), (["gpu_work"], "useful tile work")],
    ids=["guard_cost", "gpu_work"],
)
def test_a_benchmark_takes_a_config(command, expected, two_frames):
    name, *options = command
    options += ["--cfg", TINY, "--set", "DATA_CONFIG.DATA_PATH", two_frames]
    printed = subprocess.check_output([sys.executable, "-m", f"benchmarks.{name}", *options], cwd=ROOT, text=True)
    assert expected in printed


def test_a_steps_operations_include_the_sparse_ones(two_frames):
    model = tiny_experiment(two_frames).build_model()
    batch = tiny_batch(two_frames, frames=2)
    with torch.no_grad(), FlopCounterMode(display=False) as dense:
        model.first_stage(batch)
    operations, _ = count_operations(model, batch)
    assert operations > dense.get_total_flops()


def test_counting_fails_if_the_cpu_kernel_is_never_called(two_frames):
    model = tiny_experiment(two_frames).build_model()
    batch = tiny_batch(two_frames, frames=2)
    with use_backend("torch"), pytest.raises(SystemExit, match="no sparse operation was counted"):
        count_operations(model, batch)
