"""Compiles every GPU kernel and tile for each GPU generation, with no GPU, and checks the machine code.

    python -m benchmarks.kernel_report

The launchers run as usual, on a driver that only names its target, so this compiles exactly what a GPU would.
"""

import argparse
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

import ops_cuda
from benchmarks.narrow_offsets import narrow_offsets
from ops_cuda import launch, tiles
from pcdet.ops import probes

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # for one block
TYPES = {"float32": torch.float32, "tf32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# SECOND's layers reach every tile, and the last is ragged in both directions.
CHANNELS = [(4, 16), (16, 16), (16, 32), (32, 32), (32, 64), (64, 64), (64, 128), (5, 96)]
TENSOR_CORES = re.compile(r"wgmma|tcgen05\.mma|mma\.sync")
PRODUCTS = ("_convolve", "_weight_gradient")


class Compiled(NamedTuple):
    kernel: str
    precision: str
    shape: str
    registers: int
    spilled: int  # bytes of stack
    shared: int  # bytes
    instruction: str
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


def compile_launches(operator: str, variant: tuple[Any, ...], capability: int, rows: int = 150) -> list[Any]:
    compiled = []

    def compile_only(kernel: launch.Kernel, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        compiled.append(kernel.jit.warmup(*arguments, grid=grid, **constants))

    triton.runtime.driver.set_active(NoGpu(capability))
    with (
        mock.patch.object(launch.Kernel, "__call__", compile_only),
        mock.patch.object(tiles, "capability", return_value=divmod(capability, 10)),
    ):
        getattr(ops_cuda, operator)(*probes.make_arguments(operator, variant, rows))
    return compiled


def cases(channels: list[tuple[int, int]]) -> Iterator[tuple[str, tuple[Any, ...], str, str]]:
    """(operator, variant, precision, shape)."""
    for operator, probe in probes.PROBES.items():
        if operator in ("convolve", "weight_gradient"):
            for name, dtype in TYPES.items():
                yield from ((operator, (dtype, 27, *pair), name, "{} to {}".format(*pair)) for pair in channels)
        elif operator.startswith("max_pool"):
            yield from ((operator, (dtype, 8, 32), name, "") for name, dtype in TYPES.items() if name != "tf32")
        else:
            yield from ((operator, variant, "", "") for variant in probe.usual)


def inspect(kernel: Any, capability: int, precision: str, shape: str) -> Compiled:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder) / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    instruction, is_product = "".join(TENSOR_CORES.findall(kernel.asm["ptx"])[:1]), kernel.name in PRODUCTS
    faults = {
        "too much shared memory": kernel.metadata.shared > 1024 * SHARED_KIB[capability],
        "no tensor cores": is_product and capability >= 80 and precision != "float32" and not instruction,
        "tensor cores round float32": precision == "float32" and bool(instruction),
        "spills": is_product and stack > 0,
        "uses atomics": bool(re.search(r"\b(atom|red)\.global", kernel.asm["ptx"])),
        "needs memory from outside torch": getattr(kernel.metadata, "global_scratch_size", 0) > 0,
    }
    problems = [fault for fault, found in faults.items() if found]
    problems += [f"32-bit offset: {line}" for line in narrow_offsets(kernel.asm["ttir"])]
    return Compiled(kernel.name, precision, shape, registers, stack, kernel.metadata.shared, instruction, problems)


def report(capability: int, channels: list[tuple[int, int]]) -> list[Compiled]:
    results: dict[str, Compiled] = {}
    for operator, variant, precision, shape in cases(channels):
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        kernels = compile_launches(operator, variant, capability)
        for kernel in (kernel for kernel in kernels if kernel.hash not in results):
            results[kernel.hash] = inspect(kernel, capability, precision, shape)
        for rows in (1, 16, 1001):  # Triton likes to specialise on 1 and on multiples of 16
            if {other.hash for other in compile_launches(operator, variant, capability, rows)} - results.keys():
                results[kernels[0].hash].problems.append(f"compiled anew for {rows} rows")
    return list(results.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sm", type=int, nargs="+", choices=SHARED_KIB, default=list(SHARED_KIB))
    parser.add_argument("--quick", action="store_true", help="only the layer from 64 to 64 channels")
    parser.add_argument("--verbose", action="store_true", help="a line for each kernel")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        sys.exit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    failed = False
    for capability in args.sm:
        results = report(capability, [(64, 64)] if args.quick else CHANNELS)
        for result in (result for result in results if args.verbose or result.problems):
            print(
                f"  {result.kernel:15}{result.precision:9}{result.shape:10}"
                f"{result.registers:4} registers {result.spilled:5} B stack "
                f"{result.shared / 1024:5.1f} KiB shared  {result.instruction:12}{'; '.join(result.problems)}"
            )
        products, problems = [r for r in results if r.kernel in PRODUCTS], sum(bool(r.problems) for r in results)
        print(
            f"sm_{capability}: {len(results)} kernels, {problems} with problems. The convolutions: at most "
            f"{max(r.registers for r in products)} registers, {max(r.spilled for r in products)} B spilled and "
            f"{max(r.shared for r in products) / 1024:.0f} of {SHARED_KIB[capability]} KiB shared; "
            f"{', '.join(sorted({r.instruction for r in products} - {''})) or 'no tensor cores'}. "
            f"The others: at most {max(r.spilled for r in results if r not in products)} B of stack",
            flush=True,
        )
        failed |= problems > 0
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
