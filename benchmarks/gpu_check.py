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
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
HARNESS = ROOT / "harness"
LEAST_DEMO_AP = 50
LARGE_GPU = 11 << 30  # bytes, for crash D

# pcdet's dependencies, each with the module that it installs. The parts that train are skipped if one is missing.
FOR_TRAINING = {
    "charset-normalizer": "charset_normalizer",
    "defusedxml": "defusedxml",
    "easydict": "easydict",
    "filelock": "filelock",
    "matplotlib": "matplotlib",
    "numba": "numba",
    "numpy": "numpy",
    "pillow": "PIL",
    "platformdirs": "platformdirs",
    "pydantic": "pydantic",
    "python-neo-lzf": "lzf",
    "pyyaml": "yaml",
    "rich": "rich",
    "scipy": "scipy",
    "tensorboard": "tensorboard",
    "torch": "torch",
}

Overrides = Mapping[str, object]  # config keys and their values, for `--set`

# What Triton's interpreter can do in seconds.
REHEARSAL: Overrides = {
    "DATA_CONFIG.DATA_PROCESSOR.2.MAX_NUMBER_OF_VOXELS": "{train: 10, test: 10}",
    "OPTIMIZATION.NUM_EPOCHS": 1,
    "MODEL.BACKBONE_3D": "{NAME: VoxelBackBone8x, NUM_FILTERS: [4, 4, 4, 4], OUT_CHANNELS: 4}",
    "MODEL.POST_PROCESSING.NMS_CONFIG.NMS_PRE_MAXSIZE": 40,
    "DATA_CONFIG.POINT_CLOUD_RANGE": "0,-8,-3,16,8,1",
}


class Failed(Exception):
    """A part did not do what it should."""


class Skipped(Exception):
    """A part cannot run on this machine."""


class Incident(NamedTuple):
    """What went wrong in a training, and what the guard did about it."""

    cause: str
    action: str


class Parts:
    """The parts of the check. Each public method is one, and raises `Failed` or `Skipped` unless it passes.

    Args:
        folder: For the simulated scenes and the trainings' files.
        rehearse: Whether to run on the CPU, small, with the kernels under Triton's interpreter.

    Attributes:
        printed: What the processes have printed since it was last emptied.
    """

    def __init__(self, folder: Path, rehearse: bool) -> None:
        self.folder = folder
        self.rehearse = rehearse
        self.printed = ""
        self._env = os.environ | {"PCDET_BACKEND": "cuda"}
        if rehearse:
            self.device = "cpu"
            self._size_overrides = REHEARSAL
            self._env["TRITON_INTERPRET"] = "1"
            self._env["OMP_NUM_THREADS"] = "1"  # spconv's CPU build needs it
        else:
            self.device = "cuda"
            self._size_overrides = {}
            self._env["TRITON_INTERPRET"] = "0"

    def doctor(self) -> None:
        """Every kernel passes its self-check."""
        self._run("pcdet", "doctor", "--device", self.device)

    def kernels(self) -> None:
        """The kernels pass the tests' checks."""
        self._run("harness.kernel_checks", self.device)

    def crash_c_out_of_memory(self) -> None:
        """A batch that does not fit is split into micro-batches."""
        env = {}
        if self.rehearse:
            env["PCDET_BACKEND"] = "cpu"  # its layer is too wide for the interpreter
        incidents = self._train_tiny("c", ["--batch_size", 4, "--epochs", 2], {"MODEL.VFE.NAME": "Hungry"}, env)
        _expect(Incident("out_of_memory", "split") in incidents, "no batch was split")

    def crash_d_past_2_to_the_31_bytes(self) -> None:
        """A feature matrix whose offsets do not fit into 32 bits trains with no incident."""
        overrides: dict[str, object] = {"MODEL.PFE.NAME": "Huge"}
        if self.rehearse:
            overrides["MODEL.PFE.ROWS"] = 300
        elif torch.cuda.get_device_properties(0).total_memory < LARGE_GPU:
            raise Skipped("it needs 11 GiB")
        overrides.update(self._size_overrides)
        incidents = self._train_tiny("d", ["--batch_size", 8, "--epochs", 1], overrides)
        checks = self.printed.count("checked the last row")
        _expect(not incidents and checks == 3, "the step did not run clean")

    def crash_e_device_side_assert(self) -> None:
        """Training goes on after a batch that kills the GPU's context twice, and sets that batch aside."""
        plan = [{"kind": "bad_index", "device": self.device, "backward": True, "step": 1, "times": 2}]
        env = {"FAULT_PLAN": json.dumps(plan), "FAULT_FOLDER": str(self.folder)}
        flags = ["--batch_size", 4, "--epochs", 1, "--ckpt_save_time_interval", 0, "--plugin", HARNESS / "faults.py"]
        incidents = self._train_tiny("e", flags, self._size_overrides, env)
        if self.rehearse:
            expected = Incident("unknown", "skip")  # on a CPU a bad index is an ordinary error
        else:
            expected = Incident("process_death", "set_aside")
        _expect(expected in incidents, f"no incident was {tuple(expected)}")

    def demo(self) -> None:
        """The demo's model learns to find cars."""
        if self.rehearse:
            data = self._simulate("demo", "--train", 2, "--val", 1)
        else:
            data = self._simulate("demo")
        output = self.folder / "demo run"
        self._train("cfgs/simulated/second_small.yaml", data, output, ["--val_interval", 0], self._size_overrides)
        score = json.loads((output / "metrics.json").read_text())["Car_bev/moderate_R40"]
        if not self.rehearse:
            _expect(score >= LEAST_DEMO_AP, f"Car_bev/moderate_R40 is {score:.1f}")

    def timings(self) -> None:
        """SECOND's times go into the report. They have no bar."""
        flags: list[object] = ["--cfg", "cfgs/kitti_models/second.yaml", "--device", self.device]
        overrides = {"DATA_CONFIG.DATA_PATH": self._few_scenes(), **self._size_overrides}
        if self.rehearse:
            flags += ["--repeats", 1]
            overrides["OPTIMIZATION.BATCH_SIZE_PER_GPU"] = 1
        self._run("benchmarks.gpu_timings", *flags, *_set_flag(overrides))

    def _few_scenes(self) -> Path:
        return self._simulate("few", "--train", 8, "--val", 1)

    def _simulate(self, name: str, *flags: object) -> Path:
        """Every part that trains begins here, so this is where a missing package skips it."""
        missing = [package for package, module in FOR_TRAINING.items() if importlib.util.find_spec(module) is None]
        if missing:
            raise Skipped(f"it needs {', '.join(missing)}; run `make setup`")
        self._run("pcdet", "simulate", self.folder / name, *flags)
        return self.folder / name

    def _train_tiny(
        self, name: str, flags: Sequence[object], overrides: Overrides, env: dict[str, str] | None = None
    ) -> list[Incident]:
        """Trains the tests' tiny model, with the components that provoke the crashes."""
        output = self.folder / name
        flags = ["--no_validation", "--workers", 0, "--plugin", HARNESS / "components.py", *flags]
        self._train(HARNESS / "tiny.yaml", self._few_scenes(), output, flags, overrides, env)
        return _read_incidents(output)

    def _train(
        self,
        config: Path | str,
        data: Path,
        output: Path,
        flags: Sequence[object],
        overrides: Overrides,
        env: dict[str, str] | None = None,
    ) -> None:
        flags = ["--cfg", config, "--device", self.device, "--output_dir", output, *flags]
        overrides = {"DATA_CONFIG.DATA_PATH": data, **overrides}
        self._run("pcdet", "train", *flags, *_set_flag(overrides), env=env)

    def _run(self, module: str, *arguments: object, env: dict[str, str] | None = None) -> None:
        result = subprocess.run(
            [sys.executable, "-m", module, *map(str, arguments)],
            env=self._env | (env or {}),
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.printed += result.stdout
        _expect(result.returncode == 0, f"it exited with {result.returncode}")
        _expect("back to the" not in result.stdout, "an operator fell back to plain torch")


def _expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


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


def _outcome(part: Callable[[], None]) -> str:
    try:
        part()
    except Failed as error:
        return f"FAILED: {error}"
    except Skipped as error:
        return f"skipped: {error}"
    return "passed"


def run_parts(parts: Parts, report: Path) -> bool:
    """Runs the parts in the order of their definition.

    Args:
        parts: What to run.
        report: The Markdown file to write. It is rewritten after each part, so an interrupted check leaves one too.

    Returns:
        Whether no part has failed.
    """
    heading = "# GPU check"
    if parts.rehearse:
        heading = "# Rehearsal of the GPU check: no GPU ran, and its times mean nothing"
    table = ["| Part | Seconds | Result |", "|---|---|---|"]
    details = []
    names = [name for name in vars(Parts) if not name.startswith("_")]
    for name in names:
        parts.printed = ""
        start = time.monotonic()
        outcome = _outcome(getattr(parts, name))
        seconds = time.monotonic() - start

        title = name.replace("_", " ")
        table.append(f"| {title} | {seconds:.0f} | {outcome} |")
        details.append(f"\n## {title}\n\n```\n{parts.printed}```")
        report.write_text("\n".join([heading, "", *table, *details, ""]), encoding="utf-8")
        print(table[-1], flush=True)
    return not any("FAILED" in row for row in table)


def main() -> int:
    """Runs the check, and returns 1 if a part has failed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("output/gpu_check"), help="the report's folder")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU, under Triton's interpreter")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} sees no GPU\n  fix: install its CUDA build, or add ARGS=--rehearse")

    args.output.mkdir(parents=True, exist_ok=True)
    report = args.output / "report.md"
    with tempfile.TemporaryDirectory() as folder:
        has_passed = run_parts(Parts(Path(folder), args.rehearse), report)
    print(f"The report is {report}")
    if not has_passed:
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
