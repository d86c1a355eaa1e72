import os
import subprocess
import sys

import pytest
import torch

from harness.runs import ROOT

pytest.importorskip("triton")

from benchmarks.narrow_offsets import narrow_offsets
from harness.kernel_checks import CHECKS, GPU_ONLY

COMPILING = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


@pytest.mark.parametrize("name", [name for name in CHECKS if name != GPU_ONLY])
def test_under_the_interpreter(name):
    CHECKS[name](torch.device("cpu"))


def test_the_checks_need_only_torch_triton_and_numpy():
    program = "import sys, harness.kernel_checks; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT).split()
    assert not {"numba", "pydantic", "pytest", "yaml", "rich", "filelock", "easydict"} & set(modules)


@pytest.mark.long
def test_the_machine_code():
    command = [sys.executable, "-m", "benchmarks.kernel_report"]
    result = subprocess.run(command, env=COMPILING, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "wgmma" in result.stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("tiles._STAGES = 3", "loads nothing ahead"),
        ("tiles.FORWARD[True][64] = tiles.Tile(128, 128, 32)", "one block for each SM"),
    ],
)
def test_the_report_finds_a_slow_main_loop(change, problem):
    program = f"""
from benchmarks.kernel_report import *
{change}
case = Case(CONVOLVE, (torch.float32, 27, 64, 64), "tf32", (64, 64))
print(inspect(compile_launches(case, GPUS["89"])[-1], GPUS["89"], case).problems)
"""
    assert problem in subprocess.check_output([sys.executable, "-c", program], env=COMPILING, cwd=ROOT, text=True)


def test_the_search_for_narrow_offsets_finds_them(tmp_path):
    (tmp_path / "narrow.py").write_text("""
import torch, triton, triton.language as tl
from benchmarks.kernel_report import GPUS, NoGpu

@triton.jit
def gather(x, table, y):
    row = tl.program_id(0) * 64 + tl.arange(0, 64)
    source = tl.load(table + row.to(tl.int64))
    tl.store(y + row, tl.load(x + (source * 96).to(tl.int64)))

triton.runtime.driver.set_active(NoGpu(GPUS["80"]))
print(gather.warmup(torch.float32, torch.int32, torch.float32, grid=(1,)).asm["ttir"])
""")
    ttir = subprocess.check_output(
        [sys.executable, tmp_path / "narrow.py"], env=COMPILING | {"PYTHONPATH": str(ROOT)}, text=True
    )
    assert sorted(line.split()[2] for line in narrow_offsets(ttir)) == ["arith.muli", "arith.muli", "tt.addptr"]
