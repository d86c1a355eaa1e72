import os
import platform
import subprocess
import sys

import pytest
import torch

from pcdet.errors import ConfigError
from pcdet.ops import boxes_iou_bev, cpu, reference


def operands(rows, c_in, c_out):
    table = torch.randint(-rows, rows, (rows + 3, 9), dtype=torch.int32).clamp(min=-1)
    return torch.randn(rows, c_in), torch.randn(9, c_in, c_out), torch.randn(rows + 3, c_out), table


def check_against_the_twin(rows, c_in, c_out):
    x, weight, gradient, table = operands(rows, c_in, c_out)
    for name, second in (("convolve", weight), ("weight_gradient", gradient)):
        expected = getattr(reference, name)(x.double(), second.double(), table)
        assert (getattr(cpu, name)(x, second, table) - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize(("rows", "c_in", "c_out"), [(1, 1, 1), (255, 5, 96), (600, 64, 113), (9000, 7, 16)])
def test_the_microkernel_over_ragged_tiles_and_blocks(rows, c_in, c_out):
    check_against_the_twin(rows, c_in, c_out)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
def test_the_microkernel_with_narrow_vectors(tmp_path):
    """A generic x86 has NEON's vector width."""
    program = (
        "from tests.ops.test_convolution import *; from pcdet.ops.cpu.convolution import VECTOR_BYTES;"
        "assert VECTOR_BYTES == 16; check_against_the_twin(300, 5, 45)"
    )
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=env | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)


def test_the_bits_do_not_depend_on_the_threads():
    x, weight, gradient, table = operands(9000, 8, 16)
    results = []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        results.append([cpu.convolve(x, weight, table), cpu.weight_gradient(x, gradient, table)])
    assert all(map(torch.equal, *results))


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("PCDET_BACKEND", "fastest")
    with pytest.raises(ConfigError, match="no backend named 'fastest'"):
        boxes_iou_bev(torch.ones(1, 7), torch.ones(1, 7))
