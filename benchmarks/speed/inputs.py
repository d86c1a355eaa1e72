"""The real data that the benchmarks run on."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from pcdet.config import load_config
from pcdet.datasets import Scene, collate
from pcdet.datasets.loading.frame_dataset import FrameDataset, Request
from pcdet.errors import DataError
from pcdet.experiment import Experiment
from pcdet.io.points import read_scan
from pcdet.models import Batch, Detector

ROOT = Path(__file__).parents[2]
SECOND = ROOT / "cfgs" / "kitti_models" / "second.yaml"
CENTERPOINT = ROOT / "cfgs" / "nuscenes_models" / "cbgs_voxel0075_res3d_centerpoint.yaml"


@dataclass(frozen=True)
class Inputs:
    kitti: Path
    nuscenes_scan: Path | None
    kitti_results: tuple[Path, Path] | None  # folders of labels, and of detections
    baseline: Path | None  # another checkout
    rounds: int

    @cached_property
    def experiment(self) -> Experiment:
        if not self.kitti.is_dir():
            raise DataError("there is no KITTI folder here", path=self.kitti, fix='add ARGS="--kitti DIR"')
        return Experiment(load_config(SECOND, [("DATA_CONFIG.DATA_PATH", str(self.kitti))]), SECOND)

    @cached_property
    def samples(self) -> FrameDataset:
        return self.experiment.samples(training=True)

    def batch(self, *positions: int) -> Batch:
        """Augmented and shuffled, as training sees it."""
        batch = self.samples.load(Request(0, positions)).batch
        assert batch is not None
        return batch

    def second(self) -> Detector:
        torch.manual_seed(0)
        return self.experiment.build_model()

    def centerpoint(self) -> tuple[Detector, Batch]:
        assert self.nuscenes_scan
        experiment, points = Experiment(load_config(CENTERPOINT), CENTERPOINT), read_scan(self.nuscenes_scan, 5)
        points[:, 4] = 0  # the ring's column takes the sweep's age
        scene = Scene("scan", points, np.zeros((0, 9), np.float32), np.zeros(0, str))
        scene = experiment.pipelines[False](scene, np.random.default_rng(0))
        torch.manual_seed(0)
        return experiment.build_model(), collate([scene], experiment.class_names)
