"""What an exported file says about itself, and the scans that it is checked on."""

import json
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from pcdet.config.yaml_format import plain
from pcdet.experiment import Experiment
from pcdet.inference.exported import FORMAT_VERSION, METADATA_KEY
from pcdet.structures.geometry import Array

_MADE_UP_POINTS = (3000, 1, 300, 20_000)  # the first is traced


def add_metadata(model: Any, config: Mapping[str, Any], **entries: Any) -> None:
    """Give an `onnx.ModelProto` its entry `pcdet`, which is JSON. An absolute path is cut to its last name."""
    content = {"format_version": FORMAT_VERSION, "config": _portable(plain(config)), **entries}
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps(content))


def _portable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _portable(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_portable, value))
    if isinstance(value, str) and PureWindowsPath(value).root:  # it reads both kinds of separator
        return PureWindowsPath(value).name
    return value


def made_up_scans(experiment: Experiment) -> Iterator[Array]:
    """Points in the model's frame that are spread evenly over the range."""
    settings = experiment.pipelines[False].settings
    rng = np.random.default_rng(0)
    for count in _MADE_UP_POINTS:
        points = rng.random((count, len(settings.point_feature_encoding.src_feature_list)), np.float32)
        points[:, :3] = rng.uniform(settings.point_cloud_range[:3], settings.point_cloud_range[3:], (count, 3))
        yield points
