import os
import platform
import subprocess
import sys

import pytest
import torch

from pcdet.ops.convolution import CONVOLVE, WEIGHT_GRADIENT
from pcdet.ops.cpu import convolution as cpu


def operands(rows, c_in, c_out):
    table = torch.randint(-rows, rows, (rows + 3, 9), dtype=torch.int32).clamp(min=-1)
    return torch.randn(rows, c_in), torch.randn(9, c_in, c_out), torch.randn(rows + 3, c_out), table


def check_against_the_reference(rows, c_in, c_out):
    x, weight, gradient, table = operands(rows, c_in, c_out)
    for operator, second in ((CONVOLVE, weight), (WEIGHT_GRADIENT, gradient)):
        expected = operator.kernel("torch")(x.double(), second.double(), table)
        assert (operator.kernel("cpu")(x, second, table) - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize(("rows", "c_in", "c_out"), [(1, 1, 1), (255, 5, 96), (600, 64, 113), (9000, 7, 16)])
def test_the_microkernel_over_ragged_tiles_and_blocks(rows, c_in, c_out):
    check_against_the_reference(rows, c_in, c_out)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
def test_the_microkernel_with_narrow_vectors(tmp_path):
    """A generic x86 has NEON's vector width."""
    program = (
        "from tests.ops.test_convolution import *; from pcdet.ops.cpu.convolution import VECTOR_BYTES;"
        "assert VECTOR_BYTES == 16; check_against_the_reference(300, 5, 45)"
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
