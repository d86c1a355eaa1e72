"""Compiles every GPU kernel and tile for each GPU generation, with no GPU, and checks the machine code.

    python -m benchmarks.kernel_report

The launchers run as usual, on a driver that only names its target, so this compiles exactly what a GPU would.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.narrow_offsets import narrow_offsets
from ops_cuda import launch, tiles
from pcdet.ops import Operator, declared_operators
from pcdet.ops.convolution import CONVOLVE, WEIGHT_GRADIENT
from pcdet.ops.probe import PROBE_ROWS, Variant

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # for one block
PRECISIONS = {"float32": torch.float32, "tf32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# SECOND's layers reach every tile, and the last is ragged in both directions.
CHANNELS = [(4, 16), (16, 16), (16, 32), (32, 32), (32, 64), (64, 64), (64, 128), (5, 96)]
TENSOR_CORES = re.compile(r"wgmma|tcgen05\.mma|mma\.sync")
PRODUCT_KERNELS = ("_convolve", "_weight_gradient")


class Case(NamedTuple):
    """One variant of an operator to compile, with its labels for the report."""

    operator: Operator[..., Any]
    variant: Variant
    precision: str = ""
    shape: str = ""


class Compiled(NamedTuple):
    """What one kernel's machine code uses, and what is wrong with it."""

    kernel: str
    precision: str
    shape: str
    registers: int
    spilled: int  # bytes of stack
    shared: int  # bytes
    instruction: str  # for the tensor cores, if it has one
    problems: list[str]


class NoGpu:
    """What Triton asks of a driver in order to compile."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, _: int) -> int:
        return 0


def cases(channels: list[tuple[int, int]]) -> Iterator[Case]:
    """Every declared GPU kernel in its usual variants, and the convolution's in every precision and tile."""
    for operator in declared_operators().values():
        if "cuda" not in operator.implementations:
            continue
        if operator in (CONVOLVE, WEIGHT_GRADIENT):
            for (precision, dtype), (c_in, c_out) in itertools.product(PRECISIONS.items(), channels):
                yield Case(operator, (dtype, 27, c_in, c_out), precision, f"{c_in} to {c_out}")
        else:
            for variant in operator.probe.usual_variants:
                yield Case(operator, variant, _precision_of(variant))


def _precision_of(variant: Variant) -> str:
    if variant and isinstance(variant[0], torch.dtype):
        return str(variant[0]).removeprefix("torch.")
    return ""


def compile_launches(case: Case, capability: int, rows: int = PROBE_ROWS) -> list[Any]:
    """Calls the operator's launcher, and returns the compiled kernels that it would have launched."""
    compiled = []

    def compile_only(kernel: launch.Kernel, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        compiled.append(kernel.jit.warmup(*arguments, grid=grid, **constants))

    triton.runtime.driver.set_active(NoGpu(capability))
    torch.backends.cuda.matmul.allow_tf32 = case.precision == "tf32"
    with (
        mock.patch.object(launch.Kernel, "__call__", compile_only),
        mock.patch.object(tiles, "capability", return_value=divmod(capability, 10)),
    ):
        launcher = case.operator.kernel("cuda")
        launcher(*case.operator.probe.arguments(case.variant, rows))
    return compiled


def resource_usage(kernel: Any) -> tuple[int, int]:
    """The registers and the bytes of stack of one thread, as NVIDIA's cuobjdump reads them from the binary."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers = int(re.findall(r"REG:(\d+)", usage)[0])
    stack = int(re.findall(r"STACK:(\d+)", usage)[0])
    return registers, stack


def inspect(kernel: Any, capability: int, case: Case) -> Compiled:
    """Looks for the faults that show in the machine code."""
    registers, stack = resource_usage(kernel)
    instruction = "".join(TENSOR_CORES.findall(kernel.asm["ptx"])[:1])
    is_product = kernel.name in PRODUCT_KERNELS
    faults = {
        "too much shared memory": kernel.metadata.shared > 1024 * SHARED_KIB[capability],
        "no tensor cores": is_product and capability >= 80 and case.precision != "float32" and not instruction,
        "tensor cores round float32": case.precision == "float32" and bool(instruction),
        "spills": is_product and stack > 0,
        "uses atomics": bool(re.search(r"\b(atom|red)\.global", kernel.asm["ptx"])),
        "needs memory from outside torch": getattr(kernel.metadata, "global_scratch_size", 0) > 0,
    }
    problems = [fault for fault, found in faults.items() if found]
    problems += [f"32-bit offset: {line}" for line in narrow_offsets(kernel.asm["ttir"])]
    shared = kernel.metadata.shared
    return Compiled(kernel.name, case.precision, case.shape, registers, stack, shared, instruction, problems)


def report(capability: int, channels: list[tuple[int, int]]) -> list[Compiled]:
    """Each distinct kernel for one generation of GPUs."""
    results: dict[str, Compiled] = {}
    for case in cases(channels):
        kernels = compile_launches(case, capability)
        for kernel in kernels:
            if kernel.hash not in results:
                results[kernel.hash] = inspect(kernel, capability, case)
        for rows in (1, 16, 1001):  # Triton likes to specialise on 1 and on multiples of 16
            if any(kernel.hash not in results for kernel in compile_launches(case, capability, rows)):
                results[kernels[0].hash].problems.append(f"compiled anew for {rows} rows")
    return list(results.values())


def describe(result: Compiled) -> str:
    """One kernel's line."""
    return (
        f"  {result.kernel:20}{result.precision:9}{result.shape:10}"
        f"{result.registers:4} registers {result.spilled:5} B stack "
        f"{result.shared / 1024:5.1f} KiB shared  {result.instruction:12}{'; '.join(result.problems)}"
    )


def summarise(capability: int, results: list[Compiled]) -> str:
    """One generation's line."""
    products = [result for result in results if result.kernel in PRODUCT_KERNELS]
    others = [result for result in results if result.kernel not in PRODUCT_KERNELS]
    with_problems = sum(bool(result.problems) for result in results)
    instructions = sorted({result.instruction for result in products if result.instruction})
    return (
        f"sm_{capability}: {len(results)} kernels, {with_problems} with problems. The convolutions: at most "
        f"{max(result.registers for result in products)} registers, "
        f"{max(result.spilled for result in products)} B spilled and "
        f"{max(result.shared for result in products) / 1024:.0f} of {SHARED_KIB[capability]} KiB shared; "
        f"{', '.join(instructions) or 'no tensor cores'}. "
        f"The others: at most {max(result.spilled for result in others)} B of stack"
    )


def main() -> int:
    """Reports on each generation, and returns 1 if a kernel has a problem."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sm", type=int, nargs="+", choices=SHARED_KIB, default=list(SHARED_KIB))
    parser.add_argument("--quick", action="store_true", help="only the layer from 64 to 64 channels")
    parser.add_argument("--verbose", action="store_true", help="a line for each kernel")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        sys.exit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    channels = CHANNELS
    if args.quick:
        channels = [(64, 64)]

    status = 0
    for capability in args.sm:
        results = report(capability, channels)
        for result in results:
            if args.verbose or result.problems:
                print(describe(result))
            if result.problems:
                status = 1
        print(summarise(capability, results), flush=True)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
