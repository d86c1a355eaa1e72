import importlib.util
import math
import os
import re
import subprocess
import sys

import pytest

from benchmarks.gpu_check import parts
from benchmarks.gpu_check.report import Part, run_parts
from benchmarks.gpu_check.workbench import FOR_TRAINING, ONLY_FOR_WAYMO, Failed, Skipped, Workbench
from harness.runs import ROOT


def test_it_looks_for_every_dependency():
    tomllib = pytest.importorskip("tomllib")  # from Python 3.11 on
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    packages = {re.match(r"[\w.-]+", requirement).group() for requirement in requirements}
    assert {*FOR_TRAINING, *ONLY_FOR_WAYMO} == packages
    for module in FOR_TRAINING.values():
        assert importlib.util.find_spec(module) is not None


def test_it_skips_training_and_names_a_missing_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lzf", None)
    with pytest.raises(Skipped, match="it needs python-neo-lzf;"):
        parts.demo(Workbench(tmp_path, rehearse=True))


def outcomes(report):
    return dict(re.findall(r"^\| (\w+) \| \d+ of \d+ \| (.*) \|$", report.read_text(), re.MULTILINE))


def test_the_report_names_every_part_from_the_start_and_a_failure_stops_no_other(tmp_path):
    report = tmp_path / "report.md"
    seen = {}

    def first(bench):
        seen.update(outcomes(report))
        bench.run(["no_such_module"])

    def broken(bench):
        raise KeyError("score")

    def unwanted(bench):
        raise AssertionError

    def last(bench):
        return "in part"

    every_part = [Part(check, 300) for check in (first, broken, unwanted, last)]
    bench = Workbench(tmp_path, rehearse=True)
    assert not run_parts(every_part, ["first", "broken", "last"], bench, math.inf, report)
    assert list(seen.values()) == ["started, and did not end", *["not started"] * 3]
    assert outcomes(report) == {
        "first": "FAILED: it exited with 1",
        "broken": "FAILED: KeyError('score')",
        "unwanted": "skipped: it was not asked for",
        "last": "passed, in part",
    }
    assert "No module named no_such_module" in report.read_text()

    assert run_parts(every_part, ["last"], bench, math.inf, report)
    assert not run_parts(every_part, ["last"], bench, 0, report)
    assert outcomes(report)["last"].startswith("FAILED: no time was left")


@pytest.mark.skipif(sys.platform == "win32", reason="it asks for a process by a signal")
def test_a_process_that_runs_out_of_time_is_ended(tmp_path, monkeypatch):
    bench = Workbench(tmp_path, rehearse=True)
    started = []
    start = bench._start
    monkeypatch.setattr(bench, "_start", lambda *arguments: started.append(start(*arguments)) or started[-1])
    bench.begin_part(deadline=0)
    with pytest.raises(Failed, match="ran out of time"):
        bench.run(["timeit", "import time; time.sleep(3600)"])
    with pytest.raises(ProcessLookupError):
        os.kill(started[0].pid, 0)


@pytest.mark.long
@pytest.mark.parametrize("name", [part.name for part in parts.PARTS])
def test_each_part_is_rehearsed(name, tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--parts", name, "--output", tmp_path]
    status = subprocess.run(command, cwd=ROOT).returncode
    report = tmp_path / "report.md"
    assert status == 0, report.read_text()
    assert outcomes(report)[name].startswith("passed")
