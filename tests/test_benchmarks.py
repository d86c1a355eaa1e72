import subprocess
import sys

import pytest
import torch

from benchmarks.speed.measure import Figure, Runs, alternate, check_equal
from harness.runs import ROOT, TINY


def test_peers_take_turns_and_the_first_round_does_not_count():
    calls = []
    times = alternate({name: lambda name=name: calls.append(name) for name in "ab"}, rounds=2)
    assert ("".join(calls), [len(runs) for runs in times.values()]) == ("ababab", [2, 2])


def test_a_bar_is_judged_by_the_median_of_each_rounds_ratio():
    speed = Runs([2, 30, 4]) / Runs([1, 10, 4])
    assert str(Figure("Speed", speed, "x", at_least=2)) == "| Speed | 2.00 (1.00-3.00) x | at least 2 |  |"
    assert [Figure("", speed, "", **bar).met for bar in ({"at_least": 2.1}, {"at_most": 1.9}, {})] == [
        False,
        False,
        True,
    ]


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
