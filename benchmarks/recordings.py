"""The memory of a process while it decodes a long recording: `python -m benchmarks.recordings`. It needs Linux."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np

from harness.bags import write_recording
from pcdet.io.ros.clouds import cloud_from_message
from pcdet.io.ros.recordings import Recording


def resident_megabytes() -> float:
    """What this process holds now."""
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


def main() -> None:
    """Print the figures for each kind of recording."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clouds", type=int, default=2000)
    parser.add_argument("--points", type=int, default=30_000)
    args = parser.parse_args()
    points = np.random.default_rng(0).normal(size=(args.points, 4))
    for name in ("ros1.bag", "ros2_sqlite", "ros2_mcap"):
        with tempfile.TemporaryDirectory() as folder:
            recording = Recording(write_recording(Path(folder) / name, itertools.repeat(points, args.clouds)))
            megabytes = []
            start = time.process_time()
            for _, _, message in recording.messages(range(args.clouds)):
                cloud_from_message(message)
                megabytes.append(resident_megabytes())
            milliseconds = 1e3 * (time.process_time() - start) / args.clouds
        growth = max(megabytes) - megabytes[len(megabytes) // 20]
        print(f"{name}: {milliseconds:.1f} ms a cloud; memory grows by {growth:.1f} MB after the first twentieth")


if __name__ == "__main__":
    main()
