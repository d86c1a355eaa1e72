"""A checked config, and the model and data that it describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, field_validator

from pcdet.config.paths import find_data_folder
from pcdet.config.settings import Settings, parse_settings
from pcdet.config.yaml_format import plain
from pcdet.datasets import Pipeline
from pcdet.datasets.loading.frame_dataset import Fade, FrameDataset
from pcdet.datasets.source import Source
from pcdet.models import Detector
from pcdet.runtime.settings import Runtime


class _Fading(Settings):
    disable_aug_list: tuple[str, ...]
    num_last_epochs: NonNegativeInt


class _Hooks(Settings):
    fading: _Fading | None = Field(default=None, alias="DisableAugmentationHook")


class _TopLevel(Settings):
    class_names: tuple[str, ...] = Field(min_length=1)
    data_config: dict[str, Any]
    model: dict[str, Any] = {}  # noqa: RUF012  (pydantic copies defaults)
    optimization: dict[str, Any] = {}  # noqa: RUF012
    runtime: Runtime = Runtime()
    evaluation: dict[str, Any] = {}  # noqa: RUF012
    hook: _Hooks = _Hooks()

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
        self.class_names, self.runtime, self._fading = settings.class_names, settings.runtime, settings.hook.fading
        self.pipelines = {
            training: Pipeline(self.config["DATA_CONFIG"], self.class_names, training) for training in (True, False)
        }

    def build_model(self) -> Detector:
        return Detector(self.config.get("MODEL", {}), self.pipelines[False].layout)

    def source(self, training: bool) -> Source:
        """The training or the test frames, prepared if need be."""
        pipeline = self.pipelines[training]
        return pipeline.source_class(pipeline.settings, self.data_folder(), training, self.class_names)

    def data_folder(self) -> Path:
        """The folder that DATA_PATH names."""
        return find_data_folder(self.pipelines[True].settings.data_path, self.config_file)

    def resolved_config(self) -> dict[str, Any]:
        """The config with the data folder that was found, so that a stored copy works from any directory."""
        data_config = self.config["DATA_CONFIG"] | {"DATA_PATH": str(self.data_folder())}
        return self.config | {"DATA_CONFIG": data_config}

    def samples(self, training: bool, seed: int = 0) -> FrameDataset:
        fading, epochs = self._fading, self.config.get("OPTIMIZATION", {}).get("NUM_EPOCHS", 0)
        fade = Fade(fading.disable_aug_list, int(epochs) - fading.num_last_epochs) if fading else None
        return FrameDataset(self.source(training), self.pipelines[training], seed, fade)
