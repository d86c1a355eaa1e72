"""A checked config, and the model and data that it describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from pcdet.config.paths import find_data_folder
from pcdet.config.settings import Settings, parse_settings
from pcdet.config.yaml_format import plain
from pcdet.datasets import Pipeline
from pcdet.datasets.samples import Samples
from pcdet.models import Detector
from pcdet.runtime.settings import Runtime


class _TopLevel(Settings):
    class_names: tuple[str, ...] = Field(min_length=1)
    data_config: dict[str, Any]
    model: dict[str, Any] = {}  # noqa: RUF012  (pydantic copies defaults)
    optimization: dict[str, Any] = {}  # noqa: RUF012
    runtime: Runtime = Runtime()
    hook: Literal[None] = None

    @field_validator("class_names")
    @classmethod
    def _distinct(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(names)) < len(names):
            raise ValueError("a class is listed twice")
        return names


class Experiment:
    """No data is read until `samples` is called. A relative DATA_PATH is also looked for above `config_file`."""

    def __init__(self, config: Mapping[str, Any], config_file: Path) -> None:
        self.config, self.config_file = plain(config), config_file
        settings = parse_settings(_TopLevel, self.config, "")
        self.class_names, self.runtime = settings.class_names, settings.runtime
        self._pipelines = {
            training: Pipeline(self.config["DATA_CONFIG"], self.class_names, training) for training in (True, False)
        }

    def build_model(self) -> Detector:
        return Detector(self.config.get("MODEL", {}), self._pipelines[False].layout)

    def samples(self, training: bool, seed: int = 0) -> Samples:
        """The training or the test frames, prepared if need be. `config` gets the data folder that was found."""
        pipeline = self._pipelines[training]
        root = find_data_folder(pipeline.settings.data_path, self.config_file)
        self.config["DATA_CONFIG"]["DATA_PATH"] = str(root)
        return Samples(pipeline.source_class(pipeline.settings, root, training), pipeline, seed)
