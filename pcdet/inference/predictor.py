"""A trained detector, for scans from files or from memory."""

import copy
import itertools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast, get_args, overload

import numpy as np
import torch

from pcdet.checks.scan_profile import differences
from pcdet.config.settings import parse_settings
from pcdet.datasets import Scene, collate
from pcdet.datasets.conventions import ScanSettings
from pcdet.datasets.custom.cameras import in_level_frame
from pcdet.datasets.scene import finite_points, within
from pcdet.errors import ConfigError, PcdetError
from pcdet.experiment import Experiment
from pcdet.inference.detection import as_boxes, detect
from pcdet.inference.exported import ExportedDetector, is_exported, read_model_file
from pcdet.inference.given_scans import ScanLike, given_cloud, is_list_of_scans
from pcdet.inference.prediction import Prediction
from pcdet.inference.scan_cameras import ScanCameras
from pcdet.inference.shipped_match import config_of
from pcdet.io.scans import Cloud, FieldNames, read_cloud
from pcdet.io.scans.columns import contradicts_columns
from pcdet.models import Detections, Detector
from pcdet.models.memory_format import place_model
from pcdet.models.starter import STARTER_FILE
from pcdet.models.weights import apply_weights
from pcdet.ops.backend import on_the_host
from pcdet.runtime.devices import amp_dtype, choose_device, device_of
from pcdet.runtime.incidents import Incident
from pcdet.structures import Boxes, Camera
from pcdet.structures.geometry import Array, wrap_angle

Threshold = float | Mapping[str, float] | Literal["suggested"] | None
Precision = Literal["float32", "float16", "bfloat16"]
USUAL_THRESHOLD = 0.3  # for a class that has no suggested one

_BYTES_PER_VALUE = 4  # in a .bin file
_WARM_UP_POINTS = 20_000
_BATCH_SIZE = 4


class UnfamiliarScanWarning(PcdetError, UserWarning):
    """A scan is unlike those that the model was trained on, in its range, ground height, intensity or density."""


class _Placed(NamedTuple):
    """A scan in the model's frame. The fields are the arguments of `Predictor.detect`."""

    points: Array
    origin: Array | None
    cameras: Sequence[Camera]
    path: Path | None


class Predictor:
    """Finds objects in scans. Make one with `starter` or `from_checkpoint`, and call it with a scan.

    A call goes through `read`, `place` and `detect`, which can also be used one by one.

    ```python
    predictor = Predictor.from_checkpoint("best.pth")
    boxes, names, scores = predictor("scan.pcd", score_threshold="suggested")
    ```

    Args:
        experiment: The model's config.
        checkpoint: The content of the checkpoint.
        path: Its file, for messages.
        device: Where the model is to run.
        precision: The type in which its layers compute.

    Attributes:
        model: The detector, in evaluation mode.
        class_names: Its classes.
        data_settings: The checked DATA_CONFIG.
        suggested_thresholds: For each class, the score that gave the best F1 in validation, or 0.3 if the checkpoint
            has none.
    """

    def __init__(
        self,
        experiment: Experiment,
        checkpoint: Mapping[str, Any],
        path: Path,
        device: torch.device,
        precision: Precision = "float32",
    ) -> None:
        if precision not in get_args(Precision):
            raise ConfigError(
                f"there is no precision {precision!r}", fix=f"use one of {', '.join(get_args(Precision))}"
            )
        self._amp_dtype = None
        if precision != "float32":
            self._amp_dtype = amp_dtype(device, precision)
        self.experiment = experiment
        self.class_names = experiment.class_names
        self._pipeline = experiment.pipelines[False]
        self.data_settings = self._pipeline.settings
        self._scan_settings = self.data_settings.scan_settings
        self._has_given_columns = False

        if is_exported(path):
            self.model = cast(Detector, ExportedDetector(experiment, checkpoint, path, device, self._amp_dtype))
        else:
            self.model = experiment.build_model()
            apply_weights(self.model, checkpoint["model_state"], path)
        place_model(self.model, device).eval()
        self._cameras = ScanCameras(experiment, self.model)

        self._training_profile = checkpoint.get("scan_profile", {})
        self.suggested_thresholds = dict.fromkeys(self.class_names, USUAL_THRESHOLD) | checkpoint.get("thresholds", {})

    @classmethod
    def from_checkpoint(
        cls,
        path: str | Path,
        device: str | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        origin: tuple[float, float, float] | Literal["each_scan", "ground"] | None = None,
        intensity_range: tuple[float, float] | None = None,
        columns: int | None = None,
        fields: FieldNames | None = None,
        scale: float | None = None,
        rotation: tuple[float, float, float] | None = None,
        precision: Precision = "float32",
    ) -> "Predictor":
        """Load a trained model. Neither its config file nor its data is needed.

        The arguments from `origin` to `rotation` are for scans that are unlike the training data. They replace the keys
        of DATA_CONFIG.SCANS.

        Args:
            path: A checkpoint of pcdet or OpenPCDet, or a file of `pcdet export --end_to_end`, which runs on the CPU.
            device: Such as `cpu` or `cuda:1`. By default a GPU, if there is one.
            config: A loaded config, in place of the checkpoint's. OpenPCDet's checkpoints have none. Without this they
                get the one shipped config that they fit, and a warning is logged.
            origin: The point that is subtracted from a scan and added to its boxes, in metres. `each_scan` takes
                each scan's middle, at the height of its ground, and `ground` only that height.
            intensity_range: The intensities that become 0 and 1.
            columns: How many values a point has in a `.bin` file.
            fields: The names or numbers of the scans' columns, as for `read_cloud`.
            scale: The metres in a unit of the scans' coordinates. Boxes come back in that unit.
            rotation: The sensor's roll, pitch and yaw in radians, by which a scan is levelled.
            precision: `float16` or `bfloat16` runs the layers in half precision, which is meant for a GPU. `float16`
                rounds less. Decoding and NMS stay in float32.

        Returns:
            The predictor.

        Raises:
            CheckpointError: If the checkpoint is unreadable, needs a config, or does not fit the model.
            ConfigError: If the config or another argument is malformed.
        """
        path = Path(path)
        checkpoint = read_model_file(path)
        config = config or config_of(checkpoint, path)[0]
        if is_exported(path):
            device = device or "cpu"
        predictor = cls(Experiment(config, path), checkpoint, path, choose_device(device), precision)

        overrides = {
            "ORIGIN": origin,
            "INTENSITY_RANGE": intensity_range,
            "COLUMNS": columns,
            "FIELDS": fields,
            "SCALE": scale,
            "ROTATION": rotation,
        }
        given = {key: value for key, value in overrides.items() if value is not None}
        given_at_export = checkpoint["scans"] if is_exported(path) else {}
        predictor = predictor._with_scan_keys(given_at_export | given)
        predictor._has_given_columns = columns is not None
        return predictor

    @classmethod
    def starter(cls, device: str | None = None, **options: Any) -> "Predictor":
        """Load the model that ships with pcdet, which has seen only simulated streets.

        It finds `car`, `truck`, `bus`, `pedestrian` and `cyclist` in scans that are in metres, with z up and the sensor
        near x = y = 0. It reads no intensity, and finds the ground's height by itself.

        Args:
            device: Such as `cpu` or `cuda:1`. By default a GPU, if there is one.
            **options: The keyword arguments of `from_checkpoint`, such as `scale` or `rotation`.

        Returns:
            The predictor.
        """
        return cls.from_checkpoint(STARTER_FILE, device, **options)

    def _with_scan_keys(self, changes: Mapping[str, Any]) -> "Predictor":
        """A predictor that shares this one's model, with other values for some keys of DATA_CONFIG.SCANS."""
        changed = copy.copy(self)
        keys = self._scan_settings.model_dump(by_alias=True) | dict(changes)
        changed._scan_settings = parse_settings(ScanSettings, keys, "SCANS")
        return changed

    @overload
    def __call__(
        self, scan: ScanLike, score_threshold: Threshold = None, *, cameras: Sequence[Camera] | None = None
    ) -> Prediction: ...

    @overload
    def __call__(self, scan: list[Any], score_threshold: Threshold = None) -> list[Prediction]: ...

    def __call__(
        self, scan: Any, score_threshold: Threshold = None, *, cameras: Sequence[Camera] | None = None
    ) -> Prediction | list[Prediction]:
        """Find the objects in a scan. One that is unlike the training data draws an `UnfamiliarScanWarning`.

        Args:
            scan: A file, a `Cloud`, or points `[N, 3 or more]` as a file would hold them: x, y, z in metres, then the
                features. An organised cloud `[H, W, 3 or more]` and an array with named fields will do too. A list of
                scans is run in batches of four.
            score_threshold: The lowest score to keep: a number, a number for each of some classes, or `suggested`. A
                class that is not named gets its suggested one. Without it, the config's SCORE_THRESH alone applies.
            cameras: For a model that uses them, each with its image and a matrix for the scan's own coordinates. By
                default they are looked for beside the scan's file. With an empty list, a fusion model does without.

        Returns:
            The objects, in the scan's own coordinates. For a list, there is a prediction for each scan.

        Raises:
            DataError: If the file or an image is unreadable, or the model lacks its cameras.
            PcdetError: If the model fails on the scan, as when memory runs out.
        """
        if not is_list_of_scans(scan):
            return self._detect_batch([self._open(scan, cameras)], score_threshold)[0]
        if cameras is not None:
            raise ConfigError("`cameras` are those of one scan", fix="give the scans one by one")
        predictions = []
        for start in range(0, len(scan), _BATCH_SIZE):
            placed = list(map(self._open, scan[start : start + _BATCH_SIZE], itertools.repeat(None)))
            predictions += self._detect_batch(placed, score_threshold)
        return predictions

    def _predict(
        self, cloud: Cloud, score_threshold: Threshold, cameras: Sequence[Camera] | None, path: Path | None
    ) -> Prediction:
        return self._detect_batch([self._prepare(cloud, cameras, path)], score_threshold)[0]

    def _open(self, scan: ScanLike, cameras: Sequence[Camera] | None) -> _Placed:
        if isinstance(scan, str | Path):
            return self._prepare(self.read(Path(scan)), cameras, Path(scan))
        return self._prepare(given_cloud(scan, self._scan_settings.fields), cameras, None)

    def _prepare(self, cloud: Cloud, cameras: Sequence[Camera] | None, path: Path | None) -> _Placed:
        points, origin = self.place(cloud)
        mounting = self._scan_settings.mounting
        cameras = [in_level_frame(camera, mounting, origin) for camera in self._cameras.choose(cameras, path)]
        points = self._cameras.with_virtual_points(points, cameras)
        for problem, fix in differences(points, self._training_profile, self.data_settings):
            warning = UnfamiliarScanWarning(f"unlike the training data: {problem}", path=path, fix=fix)
            warnings.warn(warning, stacklevel=4)
        return _Placed(points, origin, cameras, path)

    @property
    def scale(self) -> float:
        """The metres in a unit of the scans, and so of the boxes."""
        return self._scan_settings.scale

    def warm_up(self) -> None:
        """Run the model once on random points, so that the first real scan is no slower than the later ones.

        The first run compiles and checks the kernels, and on a GPU lets cuDNN time its algorithms.

        Raises:
            PcdetError: If the model fails, as when memory runs out.
        """
        point_range = self.data_settings.point_cloud_range
        features = self.data_settings.point_feature_encoding.src_feature_list
        points = np.zeros((_WARM_UP_POINTS, len(features)), np.float32)
        points[:, :3] = np.random.default_rng(0).uniform(point_range[:3], point_range[3:], (_WARM_UP_POINTS, 3))
        self._run_model([_Placed(points, None, self._cameras.made_up(), None)])

    def read(self, path: Path) -> Cloud:
        """Read a scan file. A `.bin` file's columns are those of the training data, unless it shows others.

        Args:
            path: A scan in any format that `read_cloud` knows.

        Returns:
            Its points, as they are stored.

        Raises:
            DataError: If the file is unreadable.
        """
        columns = self._scan_settings.columns
        if path.suffix.lower() == ".bin" and path.is_file() and not self._has_given_columns:
            columns = columns or self._cameras.plain_columns
            if contradicts_columns(path, columns):
                columns = None
        return read_cloud(path, columns, self._scan_settings.fields)

    def place(self, cloud: Cloud) -> tuple[Array, Array]:
        """Bring a scan into the model's frame, with the model's features.

        Args:
            cloud: The scan, as it is stored.

        Returns:
            The finite points as float32 `[N, C]`, with the columns of `src_feature_list`, and the float64 origin `[3]`
            that was subtracted from them.
        """
        features = self.data_settings.point_feature_encoding.src_feature_list
        origin = self._scan_settings.origin_of(cloud)
        points = finite_points(self._scan_settings.points(cloud, origin, features))
        # Where merged sweeps have their time lag, a single nuScenes scan has the number of the laser's ring.
        if features[-1] == "timestamp" and not (points[:, -1] % 1).any():
            points[:, -1] = 0
        self.data_settings.adapt_lone_scan(points)
        return points, origin

    def detect(
        self,
        points: Array,
        origin: Array | None,
        score_threshold: Threshold,
        path: Path | None = None,
        *,
        cameras: Sequence[Camera] | None = None,
    ) -> Prediction:
        """Run the model on points that `place` gave.

        Args:
            points: Finite float32 `[N, C]`, in the model's frame.
            origin: `[3]` in metres, which is added to the boxes before the scan's rotation and scale are undone. With
                None, they stay in the model's frame.
            score_threshold: The lowest score to keep, `suggested` for each class's own, or None for no limit.
            path: The scan's file, for messages.
            cameras: For a model that uses them, with matrices for the model's frame.

        Returns:
            The objects. There are none if no point is in the model's range.

        Raises:
            PcdetError: If the model fails on the scan, as when memory runs out.
        """
        placed = _Placed(points, origin, self._cameras.choose(cameras, scan=None), path)
        return self._detect_batch([placed], score_threshold)[0]

    def _detect_batch(self, scans: Sequence[_Placed], score_threshold: Threshold) -> list[Prediction]:
        point_range = self.data_settings.point_cloud_range
        rows = [row for row, scan in enumerate(scans) if within(scan.points, point_range).any()]
        found = dict(zip(rows, self._run_model([scans[row] for row in rows]), strict=True))
        return [self._as_prediction(found.get(row), scan.origin, score_threshold) for row, scan in enumerate(scans)]

    def _as_prediction(
        self, detections: Detections | None, origin: Array | None, score_threshold: Threshold
    ) -> Prediction:
        objects = as_boxes(detections, self.class_names)

        boxes = objects.boxes.astype(np.float64)  # before the origin is added, which may be in survey coordinates
        if origin is not None:
            boxes[:, :3] += origin
            boxes = self._scan_settings.mounting.stored_boxes(boxes)
        boxes[:, 6] = wrap_angle(boxes[:, 6])
        objects = self._above_threshold(objects.replace(boxes=boxes), score_threshold)
        best_first = objects[np.argsort(-objects.scores, kind="stable")]
        return Prediction(best_first.boxes, best_first.names, best_first.scores)

    def _run_model(self, scans: Sequence[_Placed]) -> list[Detections | None]:
        if not scans:
            return []
        incidents: list[Incident] = []
        with self.experiment.runtime.applied(device_of(self.model)):
            batch = collate(list(map(self._processed, scans)), self.class_names)
            frames = detect(self.model, batch, incidents.append, self._amp_dtype)
        for scan, detections in zip(scans, frames, strict=True):
            if detections is None:
                problem = f"the model failed on this scan: {incidents[-1].detail}"
                raise PcdetError(problem, path=scan.path, fix="free some memory, or use --device cpu")
        return frames

    def _processed(self, scan: _Placed) -> Scene:
        no_boxes = np.zeros((0, 7), np.float32)
        scene = Scene("scan", scan.points, no_boxes, np.zeros(0, str), cameras=self._cameras.for_pipeline(scan.cameras))
        with on_the_host():
            return self._pipeline(scene, np.random.default_rng(0), images=self._cameras.images_are_read)

    def _above_threshold(self, objects: Boxes[Array], score_threshold: Threshold) -> Boxes[Array]:
        """Scores are compared in float32, so that a threshold which was read off a score keeps that box."""
        if score_threshold is None:
            return objects
        if score_threshold == "suggested":
            score_threshold = {}
        if isinstance(score_threshold, Mapping):
            if unknown := [name for name in score_threshold if name not in self.class_names]:
                problem = f"there is a score threshold for {unknown[0]}, which is not one of the model's classes"
                raise ConfigError(problem, fix=f"name some of {', '.join(self.class_names)}")
            by_class = self.suggested_thresholds | dict(score_threshold)
            min_scores = np.array([by_class[name] for name in objects.names], np.float32)
        else:
            min_scores = np.array(score_threshold, np.float32)
        return objects[objects.scores >= min_scores]
