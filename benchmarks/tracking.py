"""Tracks KITTI sequences with the defaults of `pcdet track`, times the tracker, and has TrackEval score the result.

    python -m benchmarks.tracking DATA --scorer path/to/python

DATA has `label_02/`, `evaluate_tracking.seqmap.val`, and detections in AB3DMOT's form as `detections/Car/0006.txt`. The
scorer is the Python of an environment of its own, with `trackeval`.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from pcdet.cli import main as pcdet
from pcdet.inference import Tracker
from pcdet.inference.tracking import calibration
from pcdet.inference.tracking.kitti_files import read_kitti_recording

_SCORING = """
import sys, trackeval
labels, results = sys.argv[1:]
keys = {"GT_FOLDER": labels, "TRACKERS_FOLDER": results, "SPLIT_TO_EVAL": "val", "PRINT_CONFIG": False}
data = trackeval.datasets.Kitti2DBox(keys)
hota = trackeval.metrics.HOTA()
for mode in sorted(data.tracker_list):
    raw = {name: data.get_raw_seq_data(mode, name) for name in data.seq_list}
    for kind in data.class_list:
        each = {name: hota.eval_sequence(data.get_preprocessed_seq_data(raw[name], kind)) for name in raw}
        figures = {"all": hota.combine_sequences(each)} | each
        print(mode, kind, "HOTA:", *(f"{name} {100 * found['HOTA'].mean():.1f} " for name, found in figures.items()))
"""


def convert(detections: Path, folder: Path) -> None:
    """Write KITTI tracking files, each with all the classes."""
    for path in sorted(detections.glob("*/*.txt")):
        with (folder / path.name).open("a") as file:
            for line in path.read_text().splitlines():
                frame, _, *numbers, alpha = line.split(",")
                image_box, score, box = numbers[:4], numbers[4], numbers[5:]
                print(frame, -1, path.parent.name, 0, 0, alpha, *image_box, *box, score, file=file)


def time_updates(folder: Path) -> list[float]:
    """The seconds of this thread's processor time for each call of `Tracker.update`."""
    seconds = []
    for recording in calibration.calibrated([read_kitti_recording(path, 0.1) for path in sorted(folder.iterdir())]):
        tracker = Tracker(calibration.THRESHOLD)
        for found in recording.by_frame(recording.objects):
            start = time.thread_time()
            tracker.update(found.boxes, found.names, found.scores)
            seconds.append(time.thread_time() - start)
    return seconds


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--scorer", type=Path, required=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as results:
        convert(args.data / "detections", Path(inputs))
        for mode, flags in {"online": [], "offline": ["--offline"]}.items():
            if pcdet(["track", inputs, "--out", f"{results}/{mode}/data", *flags]):
                raise SystemExit(1)
        milliseconds = 1e3 * np.array(time_updates(Path(inputs)))
        print(f"An update takes {milliseconds.mean():.2f} ms; 99% take under {np.quantile(milliseconds, 0.99):.2f} ms")
        subprocess.run([args.scorer, "-c", _SCORING, args.data, results], check=True)


if __name__ == "__main__":
    main()
