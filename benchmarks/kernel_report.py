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
from pcdet.ops.convolution import CONVOLVE, CONVOLVE_AND_NORMALISE, WEIGHT_GRADIENT
from pcdet.ops.probe import PROBE_ROWS, Variant


class Gpu(NamedTuple):
    """A generation of GPUs to compile for.

    Attributes:
        target: Triton's description of it.
        capability: As torch reports it.
        shared_kib: The shared memory that one block may have.
    """

    target: GPUTarget
    capability: tuple[int, int]
    shared_kib: int

    @property
    def is_amd(self) -> bool:
        return bool(self.target.backend == "hip")


def _nvidia(sm: int, shared_kib: int) -> Gpu:
    return Gpu(GPUTarget("cuda", sm, 32), divmod(sm, 10), shared_kib)


GPUS = {
    "75": _nvidia(75, 64),
    "80": _nvidia(80, 163),
    "86": _nvidia(86, 99),
    "89": _nvidia(89, 99),
    "90": _nvidia(90, 227),
    "100": _nvidia(100, 227),
    "120": _nvidia(120, 99),
    "gfx942": Gpu(GPUTarget("hip", "gfx942", 64), (9, 4), 64),
}
REGISTERS_PER_SM = 65536
RESERVED_SHARED = 1024  # bytes that CUDA keeps for each block, from Ampere on
PRECISIONS = {"float32": torch.float32, "tf32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# SECOND's layers reach every tile, and the last is ragged in both directions.
CHANNELS = [(4, 16), (16, 16), (16, 32), (32, 32), (32, 64), (64, 64), (64, 128), (5, 96)]
TENSOR_CORES = re.compile(r"wgmma|tcgen05\.mma|mma\.sync|v_mfma")
ROUNDING = re.compile(r"wgmma|tcgen05\.mma|mma\.sync|v_mfma\w*xf32")  # AMD's others keep all of float32
ATOMICS = re.compile(r"\b(atom|red)\.global|\b(global|flat|buffer)_atomic")
PRODUCT_KERNELS = ("_convolve", "_convolve_and_normalise", "_weight_gradient")


class Case(NamedTuple):
    """One variant of an operator to compile, with its labels for the report."""

    operator: Operator[..., Any]
    variant: Variant
    precision: str = ""
    channels: tuple[int, ...] = ()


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

    def __init__(self, gpu: Gpu) -> None:
        self.target = gpu.target

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> object:
        return self.target.arch  # Triton keeps its compiled kernels by device

    def get_current_stream(self, _: object) -> int:
        return 0


def cases(channels: list[tuple[int, int]]) -> Iterator[Case]:
    """Every declared GPU kernel in its usual variants, and the convolution's in every precision and tile."""
    for operator in declared_operators().values():
        if "cuda" not in operator.implementations:
            continue
        if operator in (CONVOLVE, WEIGHT_GRADIENT):
            for (precision, dtype), layer in itertools.product(PRECISIONS.items(), channels):
                yield Case(operator, (dtype, 27, *layer), precision, layer)
        elif operator is CONVOLVE_AND_NORMALISE:  # its loop is that of `convolve`, so one layer for each tile does
            layers = {c_out: (c_in, c_out) for c_in, c_out in channels if c_in % 16 == 0}.values()
            for (precision, dtype), layer in itertools.product(PRECISIONS.items(), layers):
                yield Case(operator, (dtype, 27, *layer, True, True), precision, layer)
        else:
            for variant in operator.probe.usual_variants:
                yield Case(operator, variant, _precision_of(variant))


def _precision_of(variant: Variant) -> str:
    if variant and isinstance(variant[0], torch.dtype):
        return str(variant[0]).removeprefix("torch.")
    return ""


def compile_launches(case: Case, gpu: Gpu, rows: int = PROBE_ROWS) -> list[Any]:
    """Calls the operator's launcher, and returns the compiled kernels that it would have launched."""
    compiled = []

    def compile_only(kernel: launch.Kernel, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        compiled.append(kernel.jit.warmup(*arguments, grid=grid, **constants))

    triton.runtime.driver.set_active(NoGpu(gpu))
    torch.backends.cudnn.allow_tf32 = case.precision == "tf32"
    with (
        mock.patch.object(launch.Kernel, "__call__", compile_only),
        mock.patch.object(tiles, "capability", return_value=gpu.capability),
        mock.patch.object(tiles, "is_rocm", return_value=gpu.is_amd),
    ):
        launcher = case.operator.kernel("cuda")
        launcher(*case.operator.probe.arguments(case.variant, rows))
    return compiled


def resource_usage(kernel: Any, gpu: Gpu) -> tuple[int, int]:
    """The registers and the bytes of stack of one thread, from AMD's assembly or by NVIDIA's cuobjdump."""
    if gpu.is_amd:
        assembly = kernel.asm["amdgcn"]
        return _number_after(".vgpr_count:", assembly), _number_after(".private_segment_fixed_size:", assembly)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return _number_after("REG:", usage), _number_after("STACK:", usage)


def _number_after(label: str, text: str) -> int:
    return int(re.findall(rf"{re.escape(label)}\s*(\d+)", text)[0])


def blocks_per_sm(kernel: Any, gpu: Gpu, registers: int) -> int:
    """How many blocks an NVIDIA multiprocessor has registers and shared memory for. Registers come in eights."""
    threads = 32 * kernel.metadata.num_warps
    by_registers = REGISTERS_PER_SM // (threads * 8 * launch.blocks(registers, 8))
    by_shared_memory = (1024 * gpu.shared_kib + RESERVED_SHARED) // (kernel.metadata.shared + RESERVED_SHARED)
    return min(by_registers, by_shared_memory)


def copies_ahead(ttgir: str) -> bool:
    """Whether the main loop copies both operands asynchronously, and waits only for the copies of an earlier step.

    A branch around the loads would prevent that, so this also shows that the loop has none.
    """
    loop = ttgir.partition("scf.for")[2].partition("scf.yield")[0]
    operand_copies = re.findall(r"async_copy_global_to_local .*: tensor<\d+x\d+x!tt.ptr<b?f\d+>", loop)
    left_in_flight = [int(count) for count in re.findall(r"async_wait .*num = (\d+)", loop)]
    return len(operand_copies) >= 2 and min(left_in_flight, default=0) > 0


def inspect(kernel: Any, gpu: Gpu, case: Case) -> Compiled:
    """Looks for the faults that show in the machine code."""
    registers, stack = resource_usage(kernel, gpu)
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    instruction = "".join(TENSOR_CORES.findall(assembly)[:1])
    is_product = kernel.name in PRODUCT_KERNELS
    has_tensor_cores = gpu.capability >= (8, 0)
    faults = {
        "too much shared memory": kernel.metadata.shared > 1024 * gpu.shared_kib,
        "no tensor cores": is_product and has_tensor_cores and case.precision != "float32" and not instruction,
        "tensor cores round float32": case.precision == "float32" and bool(ROUNDING.search(assembly)),
        "spills": is_product and stack > 0,
        "uses atomics": bool(ATOMICS.search(assembly)),
        "needs memory from outside torch": getattr(kernel.metadata, "global_scratch_size", 0) > 0,
    }
    if is_product and has_tensor_cores and not gpu.is_amd:
        faults["one block for each SM"] = blocks_per_sm(kernel, gpu, registers) < 2
        is_aligned = all(channels % 16 == 0 for channels in case.channels)  # a copy moves whole, aligned words
        faults["loads nothing ahead"] = is_aligned and not copies_ahead(kernel.asm["ttgir"])
    problems = [fault for fault, found in faults.items() if found]
    problems += [f"32-bit offset: {line}" for line in narrow_offsets(kernel.asm["ttir"])]
    shape = " to ".join(map(str, case.channels))
    return Compiled(kernel.name, case.precision, shape, registers, stack, kernel.metadata.shared, instruction, problems)


def report(gpu: Gpu, channels: list[tuple[int, int]]) -> list[Compiled]:
    """Each distinct kernel for one generation of GPUs."""
    results: dict[str, Compiled] = {}
    for case in cases(channels):
        kernels = compile_launches(case, gpu)
        for kernel in kernels:
            if kernel.hash not in results:
                results[kernel.hash] = inspect(kernel, gpu, case)
        for rows in (1, 16, 1001):  # Triton likes to specialise on 1 and on multiples of 16
            if any(kernel.hash not in results for kernel in compile_launches(case, gpu, rows)):
                results[kernels[0].hash].problems.append(f"compiled anew for {rows} rows")
    return list(results.values())


def describe(result: Compiled) -> str:
    """One kernel's line."""
    return (
        f"  {result.kernel:24}{result.precision:9}{result.shape:10}"
        f"{result.registers:4} registers {result.spilled:5} B stack "
        f"{result.shared / 1024:5.1f} KiB shared  {result.instruction:12}{'; '.join(result.problems)}"
    )


def summarise(name: str, results: list[Compiled]) -> str:
    """One generation's line."""
    products = [result for result in results if result.kernel in PRODUCT_KERNELS]
    others = [result for result in results if result.kernel not in PRODUCT_KERNELS]
    with_problems = sum(bool(result.problems) for result in results)
    instructions = sorted({result.instruction for result in products if result.instruction})
    return (
        f"{name}: {len(results)} kernels, {with_problems} with problems. The convolutions: at most "
        f"{max(result.registers for result in products)} registers, "
        f"{max(result.spilled for result in products)} B spilled and "
        f"{max(result.shared for result in products) / 1024:.0f} of {GPUS[name].shared_kib} KiB shared; "
        f"{', '.join(instructions) or 'no tensor cores'}. "
        f"The others: at most {max(result.spilled for result in others)} B of stack"
    )


def main() -> int:
    """Reports on each generation, and returns 1 if a kernel has a problem."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sm", nargs="+", choices=GPUS, default=list(GPUS), help="NVIDIA's by number, or AMD's")
    parser.add_argument("--quick", action="store_true", help="only the layer from 64 to 64 channels")
    parser.add_argument("--verbose", action="store_true", help="a line for each kernel")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        sys.exit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    channels = CHANNELS
    if args.quick:
        channels = [(64, 64)]

    status = 0
    for name in args.sm:
        results = report(GPUS[name], channels)
        for result in results:
            if args.verbose or result.problems:
                print(describe(result))
            if result.problems:
                status = 1
        print(summarise(name, results), flush=True)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
