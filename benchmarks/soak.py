"""Trains the demo's model for 2,000 steps twice, side by side: once clean, and once under faults. Linux only.

    python -m benchmarks.soak output/soak

100 steps are faulty, and the process dies 10 times. The deaths all come in the first half, so that one process
lives through the second and a leak would show. In the second half a loader worker stalls twice, and for 200 steps
the disk is full: the kernel lets no file of the process grow past 8 kB.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from pcdet.datasets.simulated.kitti_layout import write_dataset
from pcdet.runtime.incident_log import FILE_NAME, parse_lines

ROOT = Path(__file__).resolve().parents[1]
STEPS = 2000
FAULTY_STEPS = 100
AP_MARGIN = 3.0  # points by which the two runs may differ
MEMORY_MARGIN = 1.1  # the factor by which the last process's peak may grow

# Each fault, and the cause under which every one of its strikes must be on record.
Plan = list[tuple[dict[str, Any], str]]
Verdicts = dict[str, bool]  # what was found, and whether that passes

FAULTS: Plan = [
    ({"kind": "error", "message": "unsupported scalarType", "backward": True, "times": 1}, "unknown"),
    ({"kind": "error", "message": "unsupported scalarType", "backward": True, "times": 2}, "unknown"),
    ({"kind": "nan", "times": 1}, "non_finite"),
    ({"kind": "nan", "backward": True, "times": 1}, "non_finite"),
    ({"kind": "oom", "times": 1}, "out_of_memory"),
    ({"kind": "oom", "backward": True, "times": 4}, "out_of_memory"),
    ({"kind": "error", "message": "your data exceed int32 range", "backward": True, "times": 1}, "size_limit"),
    ({"kind": "spike", "times": 1}, "spike"),
    ({"kind": "spike", "backward": True, "times": 1}, "spike"),
]
STALLS: Plan = [({"kind": "stall_worker", "step": step, "times": 1}, "hang") for step in (1100, 1700)]
FULL_DISK = [{"kind": "fill_disk", "step": 1300}, {"kind": "free_disk", "step": 1500}]
DEATHS: Plan = 2 * [
    ({"kind": "kill", "times": 1}, "process_death"),
    ({"kind": "segfault", "backward": True, "times": 1}, "process_death"),
    ({"kind": "exit", "times": 1}, "process_death"),
    ({"kind": "error", "message": "device-side assert triggered", "backward": True, "times": 1}, "process_death"),
    ({"kind": "hang", "times": 1}, "hang"),
]


def make_plan() -> Plan:
    """A fault's step counts committed steps, so the last ones stay clear of those that skips use up."""
    rng = random.Random(0)
    fatal = rng.sample(range(STEPS // 2), len(DEATHS))
    survivable = [step for step in range(STEPS - FAULTY_STEPS) if step not in fatal]
    faulty = rng.sample(survivable, FAULTY_STEPS)
    chosen = zip(fatal + faulty, DEATHS + rng.choices(FAULTS, k=FAULTY_STEPS), strict=True)
    return [(fault | {"step": step}, cause) for step, (fault, cause) in chosen] + STALLS


def start(folder: Path, data: Path, plan: list[dict[str, Any]]) -> subprocess.Popen[bytes]:
    """Start a supervised training, whose files and output go to `folder`."""
    folder.mkdir()
    command = [sys.executable, ROOT / "tools" / "train.py", "--cfg", "cfgs/simulated/second_small.yaml"]
    command += ["--output_dir", folder, "--epochs", "20", "--val_interval", "0", "--ckpt_save_time_interval", "5"]
    command += ["--workers", "1", "--plugin", ROOT / "harness" / "faults.py"]
    command += ["--set", "DATA_CONFIG.DATA_PATH", data, "OPTIMIZATION.GUARD.HANG_TIMEOUT", "20"]
    env = {"FAULT_PLAN": json.dumps(plan), "FAULT_FOLDER": str(folder), "OMP_NUM_THREADS": "1"}
    with (folder / "printed.txt").open("w") as printed:
        return subprocess.Popen(list(map(str, command)), env=os.environ | env, stdout=printed, stderr=printed)


def trainer_memory(supervisor: int) -> tuple[str, float] | None:
    """The training process's id, and its resident megabytes."""
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
        except OSError:
            continue
        if int(fields["PPid"]) == supervisor and "VmRSS" in fields:
            return status.parent.name, int(fields["VmRSS"].split()[0]) / 1024
    return None


def follow_memory(supervisor: subprocess.Popen[bytes], output: Path) -> list[tuple[str, float]]:
    """Wait for the run to end, and take its `trainer_memory` every second up to its last checkpoint."""
    measurements = []
    while supervisor.poll() is None:
        measurement = trainer_memory(supervisor.pid)
        if measurement is not None and not (output / "ckpt" / "checkpoint_epoch_20.pth").exists():
            measurements.append(measurement)
        time.sleep(1)
    return measurements


def judge_incidents(folder: Path, plan: Plan) -> Verdicts:
    """Every strike is on record under its cause, and nothing else is."""
    injected: Counter[str] = Counter()
    for number, (_, cause) in enumerate(plan):
        injected[cause] += len((folder / "faulty" / f"fault_{number}").read_text())  # one character for each strike
    # An assert is on record twice: the process reports the lost device, and the next one that process's death.
    injected["lost_device"] = sum("device-side assert" in fault.get("message", "") for fault, _ in DEATHS)
    recorded = Counter(entry["cause"] for entry in parse_lines((folder / "faulty" / FILE_NAME).read_bytes()))

    verdicts = {}
    for cause, count in injected.items():
        verdicts[f"{cause}: {count} injected, {recorded[cause]} on record"] = count == recorded[cause]
    refused = f"{recorded['failed_save']} saves and {recorded['failed_write']} other outputs"
    verdicts[f"full disk: {refused} on record"] = recorded["failed_save"] > 0 and recorded["failed_write"] > 0
    unexpected = recorded.keys() - injected.keys() - {"failed_save", "failed_write", "over_voxel_budget"}
    verdicts[f"other causes on record: {', '.join(unexpected) or 'none'}"] = not unexpected
    if (folder / "clean" / FILE_NAME).exists():
        verdicts["the clean run has some incidents"] = False
    else:
        verdicts["the clean run has no incidents"] = True
    return verdicts


def judge_accuracy(folder: Path) -> Verdicts:
    """The faults cost next to no accuracy."""
    clean = json.loads((folder / "clean" / "metrics.json").read_text())
    faulty = json.loads((folder / "faulty" / "metrics.json").read_text())
    verdicts = {}
    for key in ("Car_bev/moderate_R40", "Car_3d/moderate_R40"):
        finding = f"{key}: {clean[key]:.2f} clean, {faulty[key]:.2f} faulty"
        verdicts[finding] = abs(clean[key] - faulty[key]) <= AP_MARGIN
    return verdicts


def judge_memory(measurements: list[tuple[str, float]]) -> Verdicts:
    """The process that lived through the second half does not leak."""
    last_process, _ = measurements[-1]
    sizes = [megabytes for process, megabytes in measurements if process == last_process]
    middle = len(sizes) // 2
    early = max(sizes[:middle])
    late = max(sizes[middle:])
    finding = f"peak memory of the last process: {early:.0f} MB in its first half, {late:.0f} MB in its second"
    return {finding: late <= MEMORY_MARGIN * early}


def main() -> int:
    """Run both trainings, print each verdict, and return 1 if one fails."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder for the data and both runs")
    folder = parser.parse_args().folder.absolute()
    folder.mkdir(parents=True)
    write_dataset(folder / "data", train=200, val=200)

    plan = make_plan()
    clean = start(folder / "clean", folder / "data", [])
    faulty = start(folder / "faulty", folder / "data", [fault for fault, _ in plan] + FULL_DISK)
    memory = follow_memory(faulty, folder / "faulty")
    statuses = [clean.wait(), faulty.wait()]
    if any(statuses):
        raise SystemExit(f"the runs ended with {statuses}; see {folder}/*/printed.txt")

    verdicts = judge_incidents(folder, plan) | judge_accuracy(folder) | judge_memory(memory)
    status = 0
    for finding, has_passed in verdicts.items():
        if has_passed:
            print("ok  ", finding)
        else:
            print("FAIL", finding)
            status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
