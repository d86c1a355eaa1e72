"""Finds the benchmark that a data set or a command names.

A benchmark that ships with pcdet is a folder beside this file, whose `scorer` module is imported below.
"""

from collections.abc import Mapping
from typing import Any

import pcdet.evaluation.argoverse2.scorer
import pcdet.evaluation.kitti.scorer
import pcdet.evaluation.lidar.scorer
import pcdet.evaluation.nuscenes.scorer
import pcdet.evaluation.once.scorer
import pcdet.evaluation.waymo.scorer  # noqa: F401  (they register)
from pcdet.datasets import Source
from pcdet.evaluation.scorer import BENCHMARKS, Scorer

# OpenPCDet's configs give one of these as EVAL_METRIC whatever the data set, and mean the data set's own metric.
_MEANS_THE_DATA_SETS_METRIC = ("kitti", "nuscenes", "lyft")


def find_benchmark(name: str, where: str) -> type[Scorer]:
    """The scorer class under a name. `where` says in the `ConfigError` who gave a name that is unknown."""
    return BENCHMARKS.lookup(name, where)


def build_scorer(source: Source, eval_metric: str | None, evaluation: Mapping[str, Any]) -> Scorer:
    """Make the scorer of the source's benchmark, unless the config names another.

    Args:
        source: The frames to score.
        eval_metric: The config's MODEL.POST_PROCESSING.EVAL_METRIC, or None if it has none.
        evaluation: The config's EVALUATION block.

    Raises:
        ConfigError: If the benchmark is unknown, or does not suit the source or the config.
    """
    if eval_metric is None or eval_metric in _MEANS_THE_DATA_SETS_METRIC:
        scorer_class = find_benchmark(source.benchmark, f"{type(source).__name__}.benchmark")
    else:
        scorer_class = find_benchmark(eval_metric, "MODEL.POST_PROCESSING.EVAL_METRIC")
    return scorer_class.from_config(source, evaluation, eval_metric or scorer_class._unstated_eval_metric)
