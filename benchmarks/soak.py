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
STEPS, FAULTY_STEPS, AP_MARGIN, MEMORY_MARGIN = 2000, 100, 3.0, 1.1
# Each fault, and the cause under which every one of its strikes must be on record.
FAULTS: list[tuple[dict[str, Any], str]] = [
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
STALLS: list[tuple[dict[str, Any], str]] = [
    ({"kind": "stall_worker", "step": step, "times": 1}, "hang") for step in (1100, 1700)
]
FULL_DISK = [{"kind": "fill_disk", "step": 1300}, {"kind": "free_disk", "step": 1500}]
DEATHS: list[tuple[dict[str, Any], str]] = 2 * [
    ({"kind": "kill", "times": 1}, "process_death"),
    ({"kind": "segfault", "backward": True, "times": 1}, "process_death"),
    ({"kind": "exit", "times": 1}, "process_death"),
    ({"kind": "error", "message": "device-side assert triggered", "backward": True, "times": 1}, "process_death"),
    ({"kind": "hang", "times": 1}, "hang"),
]


def make_plan() -> list[tuple[dict[str, Any], str]]:
    """A fault's step counts committed steps, so the last ones stay clear of those that skips use up."""
    rng = random.Random(0)
    fatal = rng.sample(range(STEPS // 2), len(DEATHS))
    faulty = rng.sample([step for step in range(STEPS - FAULTY_STEPS) if step not in fatal], FAULTY_STEPS)
    chosen = zip(fatal + faulty, DEATHS + rng.choices(FAULTS, k=FAULTY_STEPS), strict=True)
    return [(fault | {"step": step}, cause) for step, (fault, cause) in chosen] + STALLS


def start(folder: Path, data: Path, plan: list[dict[str, Any]]) -> subprocess.Popen[bytes]:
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder for the data and both runs")
    folder = parser.parse_args().folder.absolute()
    folder.mkdir(parents=True)
    write_dataset(folder / "data", train=200, val=200)
    plan = make_plan()
    runs = {"clean": [], "faulty": [fault for fault, _ in plan] + FULL_DISK}
    processes = {name: start(folder / name, folder / "data", own) for name, own in runs.items()}
    readings: list[tuple[str, float]] = []
    while processes["faulty"].poll() is None:
        if not (folder / "faulty" / "ckpt" / "checkpoint_epoch_20.pth").exists():
            readings += filter(None, [trainer_memory(processes["faulty"].pid)])
        time.sleep(1)
    if any(statuses := [process.wait() for process in processes.values()]):
        raise SystemExit(f"the runs ended with {statuses}; see {folder}/*/printed.txt")

    strikes = [folder / "faulty" / f"fault_{number}" for number in range(len(plan))]
    injected = Counter(cause for (_, cause), path in zip(plan, strikes, strict=True) for _ in path.read_text())
    # An assert is on record twice: the process reports the lost device, and the next one that process's death.
    injected["lost_device"] = sum("device-side assert" in fault.get("message", "") for fault, _ in DEATHS)
    recorded = Counter(entry["cause"] for entry in parse_lines((folder / "faulty" / FILE_NAME).read_bytes()))
    verdicts = {
        f"{cause}: {count} injected, {recorded[cause]} on record": count == recorded[cause]
        for cause, count in injected.items()
    }
    refused = f"{recorded['failed_save']} saves and {recorded['failed_write']} other outputs"
    verdicts[f"full disk: {refused} on record"] = recorded["failed_save"] > 0 and recorded["failed_write"] > 0
    unexpected = recorded.keys() - injected.keys() - {"failed_save", "failed_write", "over_voxel_budget"}
    verdicts[f"other causes on record: {', '.join(unexpected) or 'none'}"] = not unexpected
    has_false_alarm = (folder / "clean" / FILE_NAME).exists()
    verdicts[f"the clean run has {'some' if has_false_alarm else 'no'} incidents"] = not has_false_alarm
    clean, faulty = (json.loads((folder / name / "metrics.json").read_text()) for name in runs)
    for key in ("Car_bev/moderate_R40", "Car_3d/moderate_R40"):
        verdicts[f"{key}: {clean[key]:.2f} clean, {faulty[key]:.2f} faulty"] = (
            abs(clean[key] - faulty[key]) <= AP_MARGIN
        )
    last = [megabytes for process, megabytes in readings if process == readings[-1][0]]
    early, late = max(last[: len(last) // 2]), max(last[len(last) // 2 :])
    verdicts[f"peak memory of the last process: {early:.0f} MB in its first half, {late:.0f} MB in its second"] = (
        late <= MEMORY_MARGIN * early
    )
    for text, passed in verdicts.items():
        print("ok  " if passed else "FAIL", text)
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
