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
    """What every section gets: the command's flags, and the models and batches that come from them.

    Attributes:
        kitti: A folder in KITTI's layout.
        nuscenes_scan: One scan of five columns. Without it, CenterPoint is left out.
        kitti_results: A folder of labels and one of detections. Without them, the metric is left out.
        baseline: Another checkout of pcdet, whose inference is compared.
        rounds: How often a job is timed. Short jobs take a multiple, and long ones half.
    """

    kitti: Path
    nuscenes_scan: Path | None
    kitti_results: tuple[Path, Path] | None
    baseline: Path | None
    rounds: int

    @property
    def few_rounds(self) -> int:
        """For jobs that take many seconds."""
        return max(1, self.rounds // 2)

    @cached_property
    def experiment(self) -> Experiment:
        """`second.yaml` on the KITTI folder."""
        if not self.kitti.is_dir():
            raise DataError("there is no KITTI folder here", path=self.kitti, fix='add ARGS="--kitti DIR"')
        config = load_config(SECOND, [("DATA_CONFIG.DATA_PATH", str(self.kitti))])
        return Experiment(config, SECOND)

    @cached_property
    def samples(self) -> FrameDataset:
        """The training split."""
        return self.experiment.samples(training=True)

    def batch(self, *positions: int) -> Batch:
        """The frames at these positions of the first epoch, augmented and shuffled as training sees them."""
        batch = self.samples.load(Request(0, positions)).batch
        assert batch is not None
        return batch

    def second(self) -> Detector:
        """A new SECOND in training mode, with the same random weights each time."""
        torch.manual_seed(0)
        return self.experiment.build_model()

    def centerpoint(self) -> tuple[Detector, Batch]:
        """A new CenterPoint with random weights, and the nuScenes scan as a batch for it."""
        assert self.nuscenes_scan
        experiment = Experiment(load_config(CENTERPOINT), CENTERPOINT)
        points = read_scan(self.nuscenes_scan, 5)
        points[:, 4] = 0  # the ring's column takes the sweep's age
        no_boxes = np.zeros((0, 9), np.float32)
        no_names = np.zeros(0, str)
        evaluation_pipeline = experiment.pipelines[False]
        scene = evaluation_pipeline(Scene("scan", points, no_boxes, no_names), np.random.default_rng(0))
        torch.manual_seed(0)
        return experiment.build_model(), collate([scene], experiment.class_names)
