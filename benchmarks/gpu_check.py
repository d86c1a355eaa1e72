"""Checks and times pcdet on a GPU, and writes one report. `make gpu-check` runs this.

Each part is a process of its own, because one of them kills the GPU's context on purpose.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
SUPPORT = ROOT / "harness"
FOR_TRAINING = ("easydict", "filelock", "matplotlib", "numba", "PIL", "platformdirs", "pydantic", "tensorboard", "yaml")
LEAST_DEMO_AP = 50
LARGE_GPU = 11 << 30  # bytes, for crash D
# What the interpreter can do in seconds.
REHEARSAL = (
    *("DATA_CONFIG.DATA_PROCESSOR.2.MAX_NUMBER_OF_VOXELS", "{train: 10, test: 10}", "OPTIMIZATION.NUM_EPOCHS", 1),
    *("MODEL.BACKBONE_3D", "{NAME: VoxelBackBone8x, NUM_FILTERS: [4, 4, 4, 4], OUT_CHANNELS: 4}"),
    *("MODEL.POST_PROCESSING.NMS_CONFIG.NMS_PRE_MAXSIZE", 40, "DATA_CONFIG.POINT_CLOUD_RANGE", "0,-8,-3,16,8,1"),
)


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class Parts:
    """A rehearsal runs them on the CPU, small, with the kernels under Triton's interpreter."""

    def __init__(self, folder: Path, rehearse: bool) -> None:
        self.folder, self.rehearse, self.device = folder, rehearse, "cpu" if rehearse else "cuda"
        self.printed = ""
        self._env = os.environ | {"PCDET_BACKEND": "cuda", "TRITON_INTERPRET": str(int(rehearse))}
        self._env |= {"OMP_NUM_THREADS": "1"} if rehearse else {}  # spconv's CPU build needs it

    def doctor(self) -> None:
        self._run("pcdet", "doctor", "--device", self.device)

    def kernels(self) -> None:
        self._run("harness.kernel_checks", self.device)

    def crash_c_out_of_memory(self) -> None:
        # Its layer is too wide for the interpreter.
        env = {"PCDET_BACKEND": "cpu"} if self.rehearse else {}
        flags = "--batch_size", 4, "--epochs", 2, "--set", "MODEL.VFE.NAME", "Hungry"
        self._expect(("out_of_memory", "split") in self._crash("c", flags, env, small=False), "no batch was split")

    def crash_d_past_2_to_the_31_bytes(self) -> None:
        if not self.rehearse and torch.cuda.get_device_properties(0).total_memory < LARGE_GPU:
            raise Skipped("it needs 11 GiB")
        rows = ("MODEL.PFE.ROWS", 300) if self.rehearse else ()
        incidents = self._crash("d", ("--batch_size", 8, "--epochs", 1, "--set", "MODEL.PFE.NAME", "Huge", *rows), {})
        self._expect(not incidents and self.printed.count("checked the last row") == 3, "the step did not run clean")

    def crash_e_device_side_assert(self) -> None:
        plan = [{"kind": "bad_index", "device": self.device, "backward": True, "step": 1, "times": 2}]
        env = {"FAULT_PLAN": json.dumps(plan), "FAULT_FOLDER": str(self.folder)}
        flags = "--batch_size", 4, "--epochs", 1, "--ckpt_save_time_interval", 0, "--plugin", SUPPORT / "faults.py"
        # On a CPU a bad index is an ordinary error.
        expected = ("unknown", "skip") if self.rehearse else ("process_death", "set_aside")
        self._expect(expected in self._crash("e", flags, env), f"no incident was {expected}")

    def demo(self) -> None:
        data = self._scenes("demo", *(("--train", 2, "--val", 1) if self.rehearse else ()))
        self._train("cfgs/simulated/second_small.yaml", data, "demo run", ("--val_interval", 0), {}, self.rehearse)
        score = json.loads((self.folder / "demo run" / "metrics.json").read_text())["Car_bev/moderate_R40"]
        self._expect(self.rehearse or score >= LEAST_DEMO_AP, f"Car_bev/moderate_R40 is {score:.1f}")

    def timings(self) -> None:
        flags = "--device", self.device, "--set", "DATA_CONFIG.DATA_PATH", self._scenes("few", "--train", 8, "--val", 1)
        small = (*REHEARSAL, "OPTIMIZATION.BATCH_SIZE_PER_GPU", 1, "--repeats", 1) if self.rehearse else ()
        self._run("benchmarks.gpu_timings", "--cfg", "cfgs/kitti_models/second.yaml", *flags, *small)

    def _scenes(self, name: str, *flags: object) -> Path:
        if missing := [module for module in FOR_TRAINING if importlib.util.find_spec(module) is None]:
            raise Skipped(f"it needs {', '.join(missing)}; run `make setup`")
        self._run("pcdet", "simulate", self.folder / name, *flags)
        return self.folder / name

    def _crash(
        self, name: str, flags: tuple[object, ...], env: dict[str, str], small: bool = True
    ) -> list[tuple[str, str]]:
        flags = "--no_validation", "--workers", 0, "--plugin", SUPPORT / "components.py", *flags
        self._train(
            SUPPORT / "tiny.yaml",
            self._scenes("few", "--train", 8, "--val", 1),
            name,
            flags,
            env,
            small and self.rehearse,
        )
        path = self.folder / name / "incidents.jsonl"
        entries = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        return [(entry["cause"], entry["action"]) for entry in entries if entry["cause"] != "no_boxes"]

    def _train(
        self, config: object, data: Path, name: str, flags: tuple[object, ...], env: dict[str, str], small: bool
    ) -> None:
        common = "--cfg", config, "--device", self.device, "--output_dir", self.folder / name
        self._run(
            "pcdet", "train", *common, *flags, "--set", "DATA_CONFIG.DATA_PATH", data, *REHEARSAL * small, env=env
        )

    def _run(self, *command: object, env: dict[str, str] | None = None) -> None:
        result = subprocess.run(
            [sys.executable, "-m", *map(str, command)],
            env=self._env | (env or {}),
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.printed += result.stdout
        self._expect(result.returncode == 0, f"it exited with {result.returncode}")
        self._expect("back to the" not in result.stdout, "an operator fell back to plain torch")

    def _expect(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise Failed(otherwise)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("output/gpu_check"), help="the report's folder")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU, under Triton's interpreter")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} sees no GPU\n  fix: install its CUDA build, or add ARGS=--rehearse")
    title = "# Rehearsal of the GPU check: no GPU ran, and its times mean nothing" if args.rehearse else "# GPU check"
    table, details, report = ["| Part | Seconds | Result |", "|---|---|---|"], [], args.output / "report.md"
    args.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        parts = Parts(Path(folder), args.rehearse)
        for name in (name for name in vars(Parts) if not name.startswith("_")):
            parts.printed, start = "", time.monotonic()
            result = _outcome(getattr(parts, name))
            table.append(f"| {name.replace('_', ' ')} | {time.monotonic() - start:.0f} | {result} |")
            details.append(f"\n## {name.replace('_', ' ')}\n\n```\n{parts.printed}```")
            report.write_text("\n".join([title, "", *table, *details, ""]), encoding="utf-8")
            print(table[-1], flush=True)
    print(f"The report is {report}")
    return int(any("FAILED" in row for row in table))


def _outcome(part: Callable[[], None]) -> str:
    try:
        part()
    except (Failed, Skipped) as error:
        return f"{'FAILED' if isinstance(error, Failed) else 'skipped'}: {error}"
    return "passed"


if __name__ == "__main__":
    raise SystemExit(main())
