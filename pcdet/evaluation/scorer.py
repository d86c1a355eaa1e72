"""`Scorer`, which is all that an evaluation knows of a benchmark, and the registry of benchmarks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from pcdet.config.registry import Registry
from pcdet.config.settings import Settings as BaseSettings
from pcdet.config.settings import parse_settings
from pcdet.errors import ConfigError, PcdetError, first_few
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

if TYPE_CHECKING:  # so that the bare metrics can be imported without the data sets and the models
    from pcdet.datasets import Source

USE_LIDAR_METRIC = "set MODEL.POST_PROCESSING.EVAL_METRIC to lidar"  # the way out when a benchmark does not apply

AnyScorer = TypeVar("AnyScorer", bound="Scorer")
ScorerClass = TypeVar("ScorerClass", bound="type[Scorer]")


class Scores(NamedTuple):
    """What a benchmark makes of some detections.

    Attributes:
        metrics: Numbers under flat keys, for `metrics.json` and TensorBoard. A key `<class>/score_threshold` is
            stored in `best.pth` as the class's suggested threshold.
        table: The same for people to read. It goes to the log.
    """

    metrics: dict[str, float]
    table: str

    def plain_metrics(self) -> dict[str, float]:
        """Give the metrics as Python's own numbers, since neither JSON nor a safely loaded checkpoint holds numpy's."""
        return {key: np.asarray(value).item() for key, value in self.metrics.items()}


class Scorer(ABC):
    """Applies a benchmark to one split of a data set.

    A subclass sets `headline_name` and implements `score`. A data set chooses it with `Source.benchmark`. It is made
    before the first training step, so its constructor should check what it can: a mistake then costs no training.

    ```python
    @register_benchmark("counting")
    class CountingScorer(Scorer):
        headline_name = "exact_frames"

        def score(self, detections, folder):
            counts = [len(self.source.load_labels(index)[0]) for index in range(len(self.source))]
            exact = sum(len(found) == count for found, count in zip(detections, counts))
            return Scores({"exact_frames": exact}, f"{exact} frames have the right number of boxes")
    ```

    Every method that takes `detections` gets one `Boxes` for each frame of the source, in its order. They are numpy
    arrays in the model's frame: float32 `boxes` `[N, 7]`, or `[N, 9]` with velocities, their `names` and their
    `scores`. A frame that was empty or failed has no boxes.

    Args:
        source: The frames to score.
        settings: The checked EVALUATION block, as an instance of `Settings`.

    Attributes:
        Settings: The class that declares this benchmark's keys of EVALUATION. By default there are none, as befits an
            official metric, and a config that has the block is refused.
        required_source: The class that a data set must derive from, if the benchmark needs more than `Source` gives.
        headline_name: The key of the metric that picks `best.pth`, where higher is better. If `headline` is
            overridden, it is only that figure's name in the log.
    """

    Settings: ClassVar[type[BaseSettings]] = BaseSettings
    required_source: ClassVar["type[Source] | None"] = None
    headline_name: ClassVar[str]
    _unstated_eval_metric: ClassVar[str] = "kitti"  # what `from_config` is given if the config has no EVAL_METRIC
    _eval_metric = ""  # what it was given

    def __init__(self, source: "Source", settings: Any) -> None:
        self.source = source
        self.settings = settings

    @classmethod
    def from_config(
        cls: type[AnyScorer], source: "Source", evaluation: Mapping[str, Any], eval_metric: str
    ) -> AnyScorer:
        """Make the scorer for a run, after checking that the data set and the config suit it.

        Args:
            source: The frames to score.
            evaluation: The config's EVALUATION block, which may be empty.
            eval_metric: The config's MODEL.POST_PROCESSING.EVAL_METRIC, for a benchmark that has variants.

        Returns:
            The scorer.

        Raises:
            ConfigError: If the data set is not a `required_source`, or the block does not suit `Settings`.
        """
        required = cls.required_source
        if required is not None and not isinstance(source, required):
            given = type(source).__name__
            problem = f"{cls.__name__} needs what a {required.__name__} knows of its frames, and {given} is not one"
            fix = f"derive {given} from {required.__name__}, or give it another `benchmark`; or {USE_LIDAR_METRIC}"
            raise ConfigError(problem, fix=fix)
        if evaluation and not cls.Settings.model_fields:
            problem = "EVALUATION does not apply to a benchmark's official metric"
            raise ConfigError(problem, fix=f"remove it, or {USE_LIDAR_METRIC}")
        scorer = cls(source, parse_settings(cls.Settings, evaluation, "EVALUATION"))
        scorer._eval_metric = eval_metric
        return scorer

    @abstractmethod
    def score(self, detections: Sequence[Boxes[Array]], folder: Path) -> Scores:
        """Compare detections with the source's labels. It is not called for a split without labels.

        Args:
            detections: Each frame's detections.
            folder: This evaluation's folder, which exists. PNG files that are put there go to TensorBoard too.

        Returns:
            The metrics, and a table of them.
        """

    def headline(self, metrics: Mapping[str, float]) -> float:
        """Give the figure by which checkpoints are ranked.

        Args:
            metrics: Those that `score` gave, and the evaluator's own.

        Returns:
            The metric under `headline_name`. Higher is better.

        Raises:
            LookupError: If there is none.
        """
        if self.headline_name not in metrics:
            raise LookupError(
                f"{type(self).__name__}.headline_name is {self.headline_name!r}, "
                f"but the metrics are {first_few(list(metrics), 8)}; name one of those"
            )
        return metrics[self.headline_name]

    def records(self, detections: Sequence[Boxes[Array]]) -> list[dict[str, Any]]:
        """Give the content of `result.pkl`, in OpenPCDet's form. Override this to add a benchmark's own keys.

        Args:
            detections: Each frame's detections.

        Returns:
            For each frame: `name`, `score`, `boxes_lidar` in the files' own coordinates, `pred_labels` counted from 1,
            and `frame_id`.
        """
        class_numbers = {name: number for number, name in enumerate(self.source.class_names, 1)}
        records = []
        for index, frame in enumerate(detections):
            record = {
                "name": frame.names,
                "score": frame.scores,
                "boxes_lidar": self.source.in_stored_coordinates(index, frame.boxes),
                "pred_labels": np.array([class_numbers[name] for name in frame.names], np.int64),
                "frame_id": self.source.frame_ids[index],
            }
            records.append(record)
        return records

    def submit(self, detections: Sequence[Boxes[Array]], folder: Path) -> None:  # noqa: B027
        """Write the files that the benchmark's server takes. By default there are none.

        Args:
            detections: Each frame's detections.
            folder: Where the files go. It may not exist yet.
        """

    @classmethod
    def score_files(cls, labels: Path, predictions: Path, split: Path | None, classes: Sequence[str] | None) -> Scores:
        """Score result files from any detector, for `pcdet evaluate`. Override this if the benchmark has such files.

        Args:
            labels: Where the benchmark's labels are.
            predictions: What `submit` writes.
            split: A list of what to score, if one was given.
            classes: The classes to score, if any were given.

        Returns:
            The metrics, and a table of them.

        Raises:
            PcdetError: By default, since no format is known.
        """
        problem = f"{cls.__name__} has no format for result files"
        raise PcdetError(problem, fix="score a checkpoint with `pcdet test`, or choose another --metric")


def check_class_names(names: Sequence[str], known: Sequence[str], benchmark: str) -> None:
    """Raise a `ConfigError` unless a benchmark knows all of a model's classes."""
    unknown = [name for name in names if name not in known]
    if unknown:
        fix = f"use some of {', '.join(known)}; or {USE_LIDAR_METRIC}"
        raise ConfigError(f"the {benchmark} metric has no class {', '.join(unknown)}", fix=fix)


BENCHMARKS: Registry[Scorer] = Registry("benchmark")


def register_benchmark(name: str) -> Callable[[ScorerClass], ScorerClass]:
    """Make a subclass of `Scorer` available to data sets and to `pcdet evaluate`.

    Args:
        name: What `Source.benchmark` and `--metric` call it.

    Returns:
        A class decorator, which raises a `ConfigError` if the name is taken, or the class has no `headline_name`.
    """

    def register(scorer_class: ScorerClass) -> ScorerClass:
        if not hasattr(scorer_class, "headline_name"):
            problem = f"{scorer_class.__name__} has no headline_name"
            raise ConfigError(problem, fix="set it to the key of the metric that is to pick the best checkpoint")
        return BENCHMARKS.register(name)(scorer_class)

    return register
