"""Scores the starter model on real scans, with no training and no flag, and times it.

    python -m benchmarks.starter [--kitti DIR] [--project DIR ...] [--argoverse2 DIR] [--nuscenes DIR] [--ckpt FILE]

The figure is the bird's-eye AP within 40 m: at IoU 0.5 for cars, and 0.25 for pedestrians. In KITTI every label in the
camera's view counts, and elsewhere those with 10 points. A detection on a label that does not count, or on a van, is
left out.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pcdet.config import load_config
from pcdet.datasets import Source
from pcdet.datasets.custom.project import read_project
from pcdet.datasets.kitti.source import KittiSource
from pcdet.evaluation import LidarMetric, evaluate_lidar
from pcdet.experiment import Experiment
from pcdet.inference import Predictor
from pcdet.io.scans import read_cloud
from pcdet.ops import boxes_iou_bev, points_in_boxes
from pcdet.structures import Boxes

_CONFIGS = Path(__file__).parents[1] / "cfgs"
_REACH = 40  # metres
_LEAST_POINTS = 10
_IOUS = {"car": 0.5, "pedestrian": 0.25}
_ON_A_LABEL = 0.25  # the IoU from which a detection is on a label that does not count
_SYNONYMS = {"regular_vehicle": "car"}
_NEUTRAL = {"car": ["van"], "pedestrian": ["person_sitting"]}


class Frame(NamedTuple):
    """A real scan with its labels. `is_in_view` tells which positions `[N, 3]` were labelled, if not all were."""

    points: np.ndarray
    boxes: np.ndarray
    names: np.ndarray
    is_in_view: Callable[[np.ndarray], np.ndarray] | None = None


def project_frames(root: Path) -> Iterator[Frame]:
    """The frames of a labelling tool's folder."""
    for frame in read_project(root).labelled:
        assert frame.labels is not None
        yield Frame(read_cloud(frame.scan).xyz, frame.labels.boxes, frame.labels.names)


def data_set_frames(config_name: str, root: Path, splits: tuple[bool, ...], **keys: object) -> Iterator[Frame]:
    """The single scans of a public data set. `splits` has True for the training frames, and False for the others."""
    config = load_config(_CONFIGS / config_name)
    config["DATA_CONFIG"].update(DATA_PATH=str(root), **keys)
    for training in splits:
        source: Source = Experiment(config, _CONFIGS / config_name).source(training)
        for index in range(len(source)):
            is_in_view = source.infos.camera(index).sees if isinstance(source, KittiSource) else None
            yield Frame(source.points(index)[:, :3], *source.labels(index), is_in_view)


def counted(frame: Frame, found: Boxes, name: str) -> tuple[Boxes, Boxes]:
    """The labels and the detections of one class that count."""

    def is_in_region(boxes: np.ndarray) -> np.ndarray:
        is_near = np.linalg.norm(boxes[:, :2], axis=1) < _REACH
        return is_near if frame.is_in_view is None else is_near & frame.is_in_view(boxes[:, :3])

    names = np.array([_SYNONYMS.get(label.lower(), label.lower()) for label in frame.names], str)
    boxes = torch.tensor(frame.boxes[:, :7], dtype=torch.float32)
    counts = (names == name) & is_in_region(frame.boxes)
    if frame.is_in_view is None:
        counts &= (
            points_in_boxes(torch.tensor(frame.points, dtype=torch.float32), boxes).sum(1).numpy() >= _LEAST_POINTS
        )
    is_neutral = np.isin(names, [name, *_NEUTRAL[name]]) & ~counts

    found = found[found.names == name]
    ious = boxes_iou_bev(torch.tensor(found.boxes, dtype=torch.float32), boxes).numpy()
    with_counted = ious[:, counts].max(1, initial=0)
    with_neutral = ious[:, is_neutral].max(1, initial=0)
    is_on_neutral = (with_neutral >= _ON_A_LABEL) & (with_neutral > with_counted)
    is_kept = ~is_on_neutral & (is_in_region(found.boxes) | (with_counted >= _IOUS[name]))
    return Boxes(frame.boxes[counts, :7], names=names[counts]), found[is_kept]


def report(title: str, frames: list[Frame], predictor: Predictor) -> None:
    """Print each class's AP, and the time for the largest scan."""
    found = [Boxes.of(predictor(frame.points)) for frame in frames]
    line = f"{title}, {len(frames)} frames:"
    for name, iou in _IOUS.items():
        labels, detections = zip(*map(counted, frames, found, [name] * len(frames)), strict=True)
        if count := sum(map(len, labels)):
            metrics = evaluate_lidar(labels, detections, [name], LidarMetric(iou_bev=iou)).metrics()
            line += f"  {name} {metrics[f'{name}/AP_bev']:.1f} ({count} labels)"

    largest = max((frame.points for frame in frames), key=len)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        predictor(largest)
        seconds.append(time.perf_counter() - started)
    print(f"{line}  {statistics.median(seconds):.2f} s for {len(largest):,} points", flush=True)


def main() -> None:
    """Score on the folders that are given."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kitti", type=Path)
    parser.add_argument("--project", type=Path, nargs="+", default=[], help="folders that `pcdet init` can read")
    parser.add_argument("--argoverse2", type=Path)
    parser.add_argument("--nuscenes", type=Path, help="the folder that holds v1.0-mini, of which mini_train is used")
    parser.add_argument("--ckpt", type=Path, help="in place of the model that ships")
    args = parser.parse_args()

    predictor = Predictor.from_checkpoint(args.ckpt) if args.ckpt else Predictor.starter()
    sets = {root.name: project_frames(root) for root in args.project}
    if args.kitti:
        sets["KITTI"] = data_set_frames("kitti_models/second.yaml", args.kitti, (True, False))
    if args.argoverse2:
        sets["Argoverse 2"] = data_set_frames("argo2_models/safdnet.yaml", args.argoverse2, (True, False))
    if args.nuscenes:
        config = "nuscenes_models/cbgs_pp_centerpoint.yaml"
        sets["nuScenes"] = data_set_frames(config, args.nuscenes, (True,), VERSION="v1.0-mini", MAX_SWEEPS=1)
    for title, frames in sets.items():
        report(title, list(frames), predictor)


if __name__ == "__main__":
    main()
