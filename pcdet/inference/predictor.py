"""A trained detector, for one scan at a time."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from pcdet.checks.scan_profile import differences
from pcdet.config.settings import parse_settings
from pcdet.datasets import Scene, collate
from pcdet.datasets.custom.conventions import ScanSettings
from pcdet.datasets.scene import finite_points, within
from pcdet.errors import CheckpointError, PcdetError
from pcdet.experiment import Experiment
from pcdet.inference.detection import as_arrays, detect
from pcdet.io.checkpoints import read_checkpoint
from pcdet.io.scans import Cloud, read_cloud
from pcdet.models.weights import apply_weights
from pcdet.ops.backend import on_the_host
from pcdet.runtime.devices import choose_device, device_of
from pcdet.runtime.incidents import Incident
from pcdet.structures.geometry import Array, wrap_angle

Threshold = float | Literal["suggested"] | None
USUAL_THRESHOLD = 0.3  # for a class that has no suggested one


class UnfamiliarScanWarning(PcdetError, UserWarning):
    """A scan is unlike those that the model was trained on."""


class Prediction(NamedTuple):
    """Best first, in the scan's own coordinates."""

    boxes: Array  # [N, 7] float64, or [N, 9] with velocities
    names: Array  # [N] str
    scores: Array  # [N] float32


class Predictor:
    """Make one with `from_checkpoint`, and call it with a scan."""

    def __init__(self, experiment: Experiment, checkpoint: Mapping[str, Any], path: Path, device: torch.device) -> None:
        self.experiment, self._pipeline = experiment, experiment.pipelines[False]
        self.data_settings = self._pipeline.settings
        self.class_names, self.model = experiment.class_names, experiment.build_model()
        apply_weights(self.model, checkpoint["model_state"], path)
        self.model.to(device).eval()
        self._scans = getattr(self.data_settings, "scans", ScanSettings())
        self._profile = checkpoint.get("scan_profile", {})
        self.suggested_thresholds = dict.fromkeys(self.class_names, USUAL_THRESHOLD) | checkpoint.get("thresholds", {})

    @classmethod
    def from_checkpoint(
        cls,
        path: str | Path,
        device: str | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        origin: tuple[float, float, float] | Literal["each_scan"] | None = None,
        intensity_range: tuple[float, float] | None = None,
        columns: int | None = None,
    ) -> "Predictor":
        """OpenPCDet's checkpoints need a `config`. The last three replace those of DATA_CONFIG.SCANS."""
        path = Path(path)
        checkpoint = read_checkpoint(path)
        if not isinstance(config := config or checkpoint.get("config"), Mapping):
            raise CheckpointError("the checkpoint carries no config", path=path, fix="give the model's YAML with --cfg")
        predictor = cls(Experiment(config, path), checkpoint, path, choose_device(device))
        given = {"ORIGIN": origin, "INTENSITY_RANGE": intensity_range, "COLUMNS": columns}
        keys = predictor._scans.model_dump(by_alias=True) | {key: own for key, own in given.items() if own is not None}
        predictor._scans = parse_settings(ScanSettings, keys, "SCANS")
        return predictor

    def __call__(self, scan: Array | torch.Tensor | str | Path, score_threshold: Threshold = None) -> Prediction:
        """`scan` is a file, or points `[N, 3 or more]` as a file would hold them.

        Without a `score_threshold`, the config's SCORE_THRESH alone applies.
        """
        path = Path(scan) if isinstance(scan, str | Path) else None
        values = scan.detach().cpu().double() if isinstance(scan, torch.Tensor) else scan
        points, origin = self.place(self.read(path) if path else Cloud.from_columns(np.asarray(values)))
        for problem, fix in differences(points, self._profile, self.data_settings):
            warnings.warn(
                UnfamiliarScanWarning(f"unlike the training data: {problem}", path=path, fix=fix), stacklevel=2
            )
        return self.detect(points, origin, score_threshold, path)

    def read(self, path: Path) -> Cloud:
        """A `.bin` file's columns are those of the training data, if its size allows."""
        columns = self._scans.columns or self.data_settings.columns
        fits = self._scans.columns or (path.is_file() and path.stat().st_size % (4 * columns) == 0)
        return read_cloud(path, columns if fits else None)

    def place(self, cloud: Cloud) -> tuple[Array, Array]:
        """The finite points in the model's frame, and the origin of that."""
        origin, features = self._scans.origin_of(cloud), self.data_settings.point_feature_encoding.src_feature_list
        points = finite_points(self._scans.points(cloud, origin, features))
        if features[-1] == "timestamp" and not (points[:, -1] % 1).any():
            points[:, -1] = 0  # a single nuScenes scan has the ring there
        return points, origin

    def detect(self, points: Array, origin: Array, score_threshold: Threshold, path: Path | None = None) -> Prediction:
        """`points` are finite, and in the model's frame. `origin` is added to the boxes."""
        found, incidents = None, list[Incident]()
        if within(points, self.data_settings.point_cloud_range).any():
            with self.experiment.runtime.applied(device_of(self.model)):
                scene = Scene("scan", points, np.zeros((0, 7), np.float32), np.zeros(0, str))
                with on_the_host():
                    scene = self._pipeline(scene, np.random.default_rng(0))
                [found] = detect(self.model, collate([scene], self.class_names), incidents.append)
            if found is None:
                problem = f"the model failed on this scan: {incidents[-1].detail}"
                raise PcdetError(problem, path=path, fix="free some memory, or use --device cpu")
        boxes, names, scores = as_arrays(found, self.class_names)
        boxes, scores = boxes.astype(np.float64), np.asarray(scores)
        boxes[:, :3], boxes[:, 6] = boxes[:, :3] + origin, wrap_angle(boxes[:, 6])
        least = (
            [self.suggested_thresholds[name] for name in names] if score_threshold == "suggested" else score_threshold
        )
        rows = np.argsort(-scores, kind="stable")
        rows = rows if least is None else rows[(scores >= np.asarray(least, np.float32))[rows]]
        return Prediction(boxes[rows], names[rows], scores[rows])
