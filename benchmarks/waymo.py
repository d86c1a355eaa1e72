"""Waymo at its real size, on generated files: the metric, the conversion of a segment, and the start of training.

Each figure comes from a new process, so that its time and its peak memory are its own.
"""

import argparse
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.nuscenes_scale import private_megabytes
from harness import waymo_files
from harness.recordings import CONFIGS
from pcdet.config import load_config
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.datasets.loading.workers import load_batches
from pcdet.evaluation.waymo.files import evaluate_objects_file
from pcdet.experiment import Experiment
from pcdet.io.waymo.messages import message_class
from pcdet.structures.geometry import Array

LABELS = 60  # in a frame
DETECTIONS = 200
FRAMES_IN_A_SEGMENT = 198
_SIZES = np.array([[4.7, 2.1, 1.7], [0.9, 0.9, 1.7], [0.2, 0.6, 0.7], [1.8, 0.8, 1.8]])  # by type


def _random_labels(rng: np.random.Generator) -> tuple[Array, Array]:
    """Types and boxes. The pedestrians stand in one crowd."""
    types = rng.choice([1, 2, 3, 4], LABELS, p=[0.5, 0.3, 0.15, 0.05])
    centres = rng.uniform([-70, -70, 0], [70, 70, 2], (LABELS, 3))
    centres[types == 2] = rng.uniform([8, 8, 1], [12, 12, 1], (np.count_nonzero(types == 2), 3))
    return types, np.column_stack([centres, _SIZES[types - 1], rng.uniform(-3, 3, LABELS)])


def write_metric_files(folder: Path, frames: int) -> None:
    """Three quarters of the detections are near a label. The scenes repeat after 200 frames."""
    rng = np.random.default_rng(0)
    scenes = []
    for _ in range(200):
        types, boxes = _random_labels(rng)
        near = rng.integers(LABELS, size=DETECTIONS)
        found = boxes[near] + rng.normal(0, 0.08, (DETECTIONS, 7)) * [1, 1, 1, 0.3, 0.3, 0.3, 1]
        found[150:, :2] = rng.uniform(-70, 70, (50, 2))
        labels = [waymo_files.Object(_name(kind), box, num_points=9) for kind, box in zip(types, boxes, strict=True)]
        detections = [waymo_files.Object(_name(kind), box) for kind, box in zip(types[near], found, strict=True)]
        entries = (
            b"".join(waymo_files.objects_entry("", 0, label) for label in labels),
            b"".join(waymo_files.objects_entry("", 0, label, rng.random()) for label in detections),
        )
        scenes.append([message_class("Objects").FromString(content) for content in entries])

    for which, name in enumerate(("labels.bin", "detections.bin")):
        with (folder / name).open("wb") as file:
            for frame in range(frames):
                objects = scenes[frame % len(scenes)][which]
                for entry in objects.objects:
                    entry.context_name = f"{frame // 200:020}_1000_000_1020_000"
                    entry.timestamp = waymo_files.START + frame
                file.write(objects.SerializeToString())


def _name(kind: int) -> str:
    return list(waymo_files.TYPES)[kind - 1]


def write_segment(folder: Path, frames: int, parquet: bool) -> None:
    """Random values compress worse than real ones. Each frame has about 180,000 points."""
    [frame] = waymo_files.random_frames(1, top_shape=(64, 2650), side_shape=(200, 600), sides=4)
    write = waymo_files.write_parquet if parquet else waymo_files.write_tfrecord
    write(folder / "training", "1", [frame._replace(timestamp=number) for number in range(frames)])


def write_infos(folder: Path, frames: int) -> None:
    """OpenPCDet's files for so many frames. All scans are links to one file, and all segments to one folder."""
    rng = np.random.default_rng(0)
    scan = folder / "scan.npy"
    np.save(scan, rng.uniform([-70, -70, -1, 0, 0, -1], [70, 70, 1, 1, 1, -1], (180_000, 6)).astype(np.float32))
    infos = []
    for number in range(FRAMES_IN_A_SEGMENT):
        types, boxes = _random_labels(rng)
        annos = {
            "name": np.array([_name(kind) for kind in types]),
            "gt_boxes_lidar": np.pad(boxes, ((0, 0), (0, 2))),
            "obj_ids": np.array([f"{track:022}" for track in range(LABELS)]),
        }
        annos |= {key: np.full(LABELS, 9) for key in ("num_points_in_gt", "tracking_difficulty")}
        annos |= {"difficulty": np.zeros(LABELS, int), "heading_angles": boxes[:, 6].copy()}
        annos |= {key: boxes[:, :3].copy() for key in ("location", "dimensions")}
        annos |= {key: np.zeros((LABELS, 2)) for key in ("speed_global", "accel_global")}
        metadata = {"context_name": "a", "timestamp_micros": number}
        infos.append({"point_cloud": {"sample_idx": number}, "metadata": metadata, "pose": np.eye(4), "annos": annos})

    first = folder / "waymo_processed_data_v0_5_0" / "segment-0"
    first.mkdir(parents=True)
    for number in range(FRAMES_IN_A_SEGMENT):
        os.link(scan, first / f"{number:04}.npy")
    names = [f"segment-{number}" for number in range(-(-frames // FRAMES_IN_A_SEGMENT))]
    (folder / "infos.pkl").write_bytes(pickle.dumps(infos))
    for name in names:
        os.link(folder / "infos.pkl", first / f"{name}.pkl")
    for name in names[1:]:
        first.with_name(name).symlink_to(first)
    (folder / "ImageSets").mkdir()
    (folder / "ImageSets" / "train.txt").write_text("\n".join(names))


def _experiment(folder: Path) -> Experiment:
    overrides = [
        ("DATA_CONFIG.DATA_PATH", str(folder)),
        ("DATA_CONFIG.SAMPLED_INTERVAL.train", "1"),
        ("DATA_CONFIG.DATA_AUGMENTOR.DISABLE_AUG_LIST", "[gt_sampling]"),
    ]
    return Experiment(load_config(CONFIGS["waymo"], overrides), CONFIGS["waymo"])


def measure_metric(folder: Path) -> dict[str, float]:
    metrics = evaluate_objects_file(folder / "labels.bin", folder / "detections.bin", None)
    return {"L2 mAPH": metrics["OBJECT_TYPE_ALL_NS_LEVEL_2/APH"]}


def measure_conversion(folder: Path) -> dict[str, float]:
    experiment = _experiment(folder)
    started = time.process_time()
    frames = len(experiment.source(training=True))
    return {"frames a second for each core": frames / (time.process_time() - started)}


def measure_first_batch(folder: Path) -> dict[str, float]:
    started = time.perf_counter()
    experiment = _experiment(folder)
    samples = experiment.samples(training=True).for_model(experiment.build_model())
    batches = load_batches(samples, [Request(0, range(4 * n, 4 * n + 4)) for n in range(20)], 2)
    next(batches)
    seconds = time.perf_counter() - started
    for _ in range(12):
        next(batches)
    workers = [private_megabytes(child.pid) for child in multiprocessing.active_children()]
    batches.close()
    return {"seconds to the first batch, after imports": seconds, "MB of a worker": max(workers)}


_MEASURES: dict[str, Callable[[Path], dict[str, float]]] = {
    "metric": measure_metric,
    "conversion": measure_conversion,
    "first_batch": measure_first_batch,
}


def _in_a_new_process(title: str, measure: str, folder: Path) -> None:
    started = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.waymo", "--measure", measure, str(folder)]
    figures = json.loads(subprocess.check_output(command).splitlines()[-1])
    figures["seconds in all"] = time.perf_counter() - started
    print(f"{title}: " + ", ".join(f"{value:.4g} {name}" for name, value in figures.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_MEASURES, default=list(_MEASURES))
    parser.add_argument("--share", type=float, default=1, help="of the real number of frames")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        figures = _MEASURES[args.measure[0]](Path(args.measure[1]))
        print(json.dumps(figures | {"MB at the peak": _peak_megabytes()}))
        return

    if "metric" in args.parts:
        for frames in (round(10_000 * args.share), round(40_000 * args.share)):
            with tempfile.TemporaryDirectory() as name:
                write_metric_files(Path(name), frames)
                _in_a_new_process(f"The metric on {frames:,} frames", "metric", Path(name))
    if "conversion" in args.parts:
        for parquet in (False, True):
            for frames in (round(20 * args.share) + 1, round(80 * args.share) + 1):
                with tempfile.TemporaryDirectory() as name:
                    write_segment(Path(name), frames, parquet)
                    _in_a_new_process(
                        f"{'Parquet' if parquet else 'TFRecord'}, {frames} frames", "conversion", Path(name)
                    )
    if "first_batch" in args.parts:
        with tempfile.TemporaryDirectory() as name:
            write_infos(Path(name), round(158_000 * args.share))
            for title in ("From OpenPCDet's infos", "From the prepared index"):
                _in_a_new_process(title, "first_batch", Path(name))


def _peak_megabytes() -> float:
    """`getrusage` would count the parent's memory at the time of the fork."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


if __name__ == "__main__":
    main()
