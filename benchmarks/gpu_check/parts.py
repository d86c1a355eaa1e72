"""The parts of the check, with the most valuable first. A new model goes into `models.MODELS`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu_check.report import Part
from benchmarks.gpu_check.sizes import REHEARSAL, SMALL_REHEARSALS, Overrides
from benchmarks.gpu_check.workbench import ROOT, Skipped, Workbench, expect, missing_packages
from pcdet.cpus import usable_cores

HARNESS = ROOT / "harness"
LEAST_DEMO_AP = 50
_GIB = 1 << 30
_MEMORY_FOR_CRASH_D = 11 * _GIB
_MEMORY_FOR_A_PROCESS = _GIB  # its context, and the small inputs of a check
_MEMORY_FOR_THE_LARGEST_CHECK = 5 * _GIB
_MOST_PROCESSES = 16


class Incident(NamedTuple):
    """What went wrong in a training, and what the guard did about it."""

    cause: str
    action: str


def warm_up(bench: Workbench) -> None:
    """The models' kernels are compiled and pass their self-checks, in several processes that share Triton's cache."""
    count = _side_by_side(bench)
    flags = []
    scenes = []
    if not missing_packages():
        flags = ["--models"]
        scenes = [bench.simulation("few"), bench.simulation("demo")]
    shares = [["benchmarks.gpu_check.warm_up", bench.device, share, count, *flags] for share in range(count)]
    bench.run(*shares, *scenes)


def doctor(bench: Workbench) -> None:
    """The machine, and every kernel's self-check."""
    bench.run(["pcdet", "doctor", "--device", bench.device])


def kernels(bench: Workbench) -> str | None:
    """The kernels pass the tests' checks: on tensor cores, with empty lists of pairs, and with the same bits twice."""
    count = _side_by_side(bench)
    bench.run(*(["harness.kernel_checks", bench.device, share, count] for share in range(count)))
    return _if_rehearsed(bench, "without tensor cores, bfloat16 and streams")


def timings(bench: Workbench) -> None:
    """SECOND's times, beside plain torch and spconv. The aims for the sparse backbone are 3 and 1.3 times as fast."""
    scenes = bench.scenes("few")
    flags: list[object] = ["--cfg", "cfgs/kitti_models/second.yaml", "--device", bench.device]
    overrides = {"DATA_CONFIG.DATA_PATH": bench.kitti or scenes, **_size_overrides(bench)}
    if bench.rehearse:
        flags += ["--repeats", 1]
        overrides["OPTIMIZATION.BATCH_SIZE_PER_GPU"] = 1
    bench.run(["benchmarks.gpu_timings", *flags, *_set_flag(overrides)])


def models(bench: Workbench) -> str | None:
    """Each model has plain torch's loss, trains and detects, in float32, float16 and bfloat16."""
    scenes = bench.scenes("few")
    bench.run(["benchmarks.gpu_check.models", bench.device, bench.kitti or scenes])
    return _if_rehearsed(bench, "with narrow layers, and bfloat16 in plain torch")


def more_models(bench: Workbench) -> str | None:
    """The same for small forms of DSVT, SAFDNet, PV-RCNN++, Part-A2 and PointRCNN, which compile side by side."""
    scenes = bench.scenes("few")
    count = min(_side_by_side(bench), len(SMALL_REHEARSALS))
    shares = [list(SMALL_REHEARSALS)[share::count] for share in range(count)]
    bench.run(*(["benchmarks.gpu_check.models", bench.device, scenes, *names] for names in shares))
    return _if_rehearsed(bench, "with few points, and bfloat16 in plain torch")


def feed(bench: Workbench) -> str | None:
    """Batches from workers reach the GPU unchanged, through pinned memory and a side stream, while it is busy."""
    bench.run(["benchmarks.gpu_check.feed", bench.device, bench.scenes("few")])
    return _if_rehearsed(bench, "without pinned memory and streams")


def nccl(bench: Workbench) -> str | None:
    """A process group of one rank runs each collective that training uses."""
    bench.run(["benchmarks.gpu_check.one_rank", bench.device, bench.scenes("few"), bench.folder / "rendezvous"])
    return _if_rehearsed(bench, "over gloo in place of NCCL")


def crash_e_device_side_assert(bench: Workbench) -> str | None:
    """Training goes on after a batch that kills the GPU's context twice, and sets that batch aside."""
    fault = {"kind": "bad_index", "device": bench.device, "backward": True, "step": 1, "times": 2}
    if bench.rehearse:  # on a CPU a bad index is an ordinary error
        fault |= {"kind": "error", "message": "CUDA error: device-side assert triggered"}
    env = {"FAULT_PLAN": json.dumps([fault]), "FAULT_FOLDER": str(bench.folder)}
    flags = ["--batch_size", 4, "--epochs", 1, "--plugin", HARNESS / "faults.py"]
    incidents = _train_tiny(bench, "e", flags, _size_overrides(bench), env)
    expect(Incident("process_death", "set_aside") in incidents, "the batch was not set aside")
    return _if_rehearsed(bench, "with an error that only has CUDA's words")


def crash_c_out_of_memory(bench: Workbench) -> str | None:
    """A batch that does not fit is split into micro-batches."""
    env = {}
    if bench.rehearse:
        env["PCDET_BACKEND"] = "cpu"  # its layer is too wide for the interpreter
    incidents = _train_tiny(bench, "c", ["--batch_size", 4, "--epochs", 2], {"MODEL.VFE.NAME": "Hungry"}, env)
    expect(Incident("out_of_memory", "split") in incidents, "no batch was split")
    return _if_rehearsed(bench, "on the CPU's kernels and memory")


def crash_d_past_2_to_the_31_bytes(bench: Workbench) -> str | None:
    """A feature matrix whose offsets do not fit into 32 bits trains with no incident."""
    overrides: dict[str, object] = {"MODEL.PFE.NAME": "Huge", **_size_overrides(bench)}
    if bench.rehearse:
        overrides["MODEL.PFE.ROWS"] = 300
    elif _gpu_memory() < _MEMORY_FOR_CRASH_D:
        raise Skipped("it needs 11 GiB")
    incidents = _train_tiny(bench, "d", ["--batch_size", 8, "--epochs", 1], overrides)
    checks = bench.printed.count("checked the last row")
    expect(not incidents and checks == 3, "the step did not run clean")
    return _if_rehearsed(bench, "with a small matrix")


def demo(bench: Workbench) -> str | None:
    """The demo's model learns to find cars."""
    output = bench.folder / "demo run"
    config = "cfgs/simulated/second_small.yaml"
    _train(bench, config, bench.scenes("demo"), output, ["--val_interval", 0], _size_overrides(bench))
    score = json.loads((output / "metrics.json").read_text())["Car_bev/moderate_R40"]
    if not bench.rehearse:
        expect(score >= LEAST_DEMO_AP, f"Car_bev/moderate_R40 is {score:.1f}")
    return _if_rehearsed(bench, "with one step, and no bar on its score")


PARTS = [
    Part(warm_up, seconds=90),
    Part(doctor, seconds=30),
    Part(kernels, seconds=100),
    Part(timings, seconds=80),
    Part(models, seconds=120),
    Part(feed, seconds=40),
    Part(crash_e_device_side_assert, seconds=90),
    Part(crash_c_out_of_memory, seconds=45),
    Part(crash_d_past_2_to_the_31_bytes, seconds=45),
    Part(nccl, seconds=40),
    Part(more_models, seconds=90),
    Part(demo, seconds=90),
]


def _if_rehearsed(bench: Workbench, remark: str) -> str | None:
    if bench.rehearse:
        return remark
    return None


def _size_overrides(bench: Workbench) -> Overrides:
    if bench.rehearse:
        return REHEARSAL
    return {}


def _gpu_memory() -> int:
    return torch.cuda.get_device_properties(0).total_memory


def _side_by_side(bench: Workbench) -> int:
    """How many processes the cores, and the GPU's memory, are enough for."""
    count = min(usable_cores(), _MOST_PROCESSES)
    if bench.rehearse:
        return count
    return max(1, min(count, (_gpu_memory() - _MEMORY_FOR_THE_LARGEST_CHECK) // _MEMORY_FOR_A_PROCESS))


def _train_tiny(
    bench: Workbench, name: str, flags: Sequence[object], overrides: Overrides, env: Mapping[str, str] | None = None
) -> list[Incident]:
    """Trains the tests' tiny model, with the components that provoke the crashes."""
    output = bench.folder / name
    flags = ["--no_validation", "--workers", 0, "--plugin", HARNESS / "components.py", *flags]
    _train(bench, HARNESS / "tiny.yaml", bench.scenes("few"), output, flags, overrides, env)
    return _read_incidents(output)


def _train(
    bench: Workbench,
    config: Path | str,
    data: Path,
    output: Path,
    flags: Sequence[object],
    overrides: Overrides,
    env: Mapping[str, str] | None = None,
) -> None:
    flags = ["--cfg", config, "--device", bench.device, "--output_dir", output, *flags]
    bench.run(["pcdet", "train", *flags, *_set_flag({"DATA_CONFIG.DATA_PATH": data, **overrides})], env=env)


def _set_flag(overrides: Overrides) -> list[object]:
    arguments: list[object] = ["--set"]
    for key, value in overrides.items():
        arguments += [key, value]
    return arguments


def _read_incidents(output: Path) -> list[Incident]:
    """A frame without boxes is left out, because it says nothing about the GPU."""
    path = output / "incidents.jsonl"
    if not path.exists():
        return []
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    return [Incident(entry["cause"], entry["action"]) for entry in entries if entry["cause"] != "no_boxes"]
