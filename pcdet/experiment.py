"""A checked config, and the model and data that it describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, field_validator

from pcdet.config.paths import find_data_folder
from pcdet.config.settings import Settings, parse_settings
from pcdet.config.yaml_format import plain
from pcdet.datasets import Pipeline, Source
from pcdet.datasets.loading.frame_dataset import Fade, FrameDataset
from pcdet.datasets.pipeline import missing_steps
from pcdet.errors import ConfigError
from pcdet.models import Detector
from pcdet.models.model_settings import missing_parts
from pcdet.runtime.settings import RuntimeSettings

Block = dict[str, Any]


class DisableAugmentationSettings(Settings):
    """HOOK.DisableAugmentationHook, which ends training on frames that are closer to the real ones."""

    disable_aug_list: tuple[str, ...]
    """The names of the augmentations to leave out in the last epochs, usually `gt_sampling`."""

    num_last_epochs: NonNegativeInt
    """How many epochs at the end of the run go without them."""


class HookSettings(Settings):
    """The HOOK block, for what changes during a run."""

    disable_augmentation: DisableAugmentationSettings | None = Field(default=None, alias="DisableAugmentationHook")
    """Leaves out some augmentations in the last epochs."""


class ExperimentSettings(Settings):
    """The top level of a config. The plain blocks are checked by the parts that they describe."""

    class_names: tuple[str, ...] = Field(min_length=1)
    """The classes to detect. Their order gives their numbers, counted from 1, and all other labels are background."""

    data_config: Block
    """The data set, and the augmentations and processors that its frames go through."""

    model: Block = Field(default_factory=dict)
    """The detector's components, by slot."""

    optimization: Block = Field(default_factory=dict)
    """The optimiser, its schedule, and the guard of the training step."""

    runtime: RuntimeSettings = RuntimeSettings()
    """The choices that concern the machine, and not the model."""

    evaluation: Block = Field(default_factory=dict)
    """The thresholds of the metric, for a benchmark that has any. An official metric has none."""

    hook: HookSettings = HookSettings()
    """What changes during a run."""

    @field_validator("class_names")
    @classmethod
    def _check_distinct(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(names)) < len(names):
            raise ValueError("a class is listed twice")
        return names


class Experiment:
    """Builds the model and the data of a config, for every command that takes one.

    Making it checks the top level and DATA_CONFIG, but reads no data: that waits for `source` or `samples`.

    Args:
        config: The loaded config, which is copied.
        config_file: Where it came from. A relative DATA_PATH is also looked for above this file.

    Attributes:
        config: The config, as plain dicts and lists.
        class_names: Its CLASS_NAMES.
        runtime: Its checked RUNTIME block.
        pipelines: The pipeline for training under `True`, and that for testing under `False`.

    Raises:
        ConfigError: If a key is missing or malformed.
    """

    def __init__(self, config: Mapping[str, Any], config_file: Path) -> None:
        self.config = plain(config)
        self.config_file = config_file
        settings = parse_settings(ExperimentSettings, self.config, "")
        self.class_names = settings.class_names
        self.runtime = settings.runtime
        self._hooks = settings.hook

        data_config = self.config["DATA_CONFIG"]
        try:
            self.pipelines = {
                True: Pipeline(data_config, self.class_names, training=True),
                False: Pipeline(data_config, self.class_names, training=False),
            }
        except ConfigError as error:  # whoever ports a config wants all that it lacks, and not one thing at a time
            lacking = [*missing_steps(data_config), *missing_parts(settings.model)]
            error.problem += "".join(f"\n  {line}" for line in lacking if line not in error.problem)
            raise

    def build_model(self) -> Detector:
        """A new detector with random weights, on the CPU."""
        return Detector(self.config.get("MODEL", {}), self.pipelines[False].layout)

    def source(self, training: bool) -> Source:
        """The training or the test frames as they are stored, prepared if need be."""
        pipeline = self.pipelines[training]
        return pipeline.source_class(pipeline.settings, self.data_folder(), training, self.class_names)

    def samples(self, training: bool, seed: int = 0) -> FrameDataset:
        """The training or the test frames as the model takes them. `seed` decides their order and augmentation."""
        return FrameDataset(self.source(training), self.pipelines[training], seed, self._fade())

    def data_folder(self) -> Path:
        """The folder that DATA_PATH names."""
        return find_data_folder(self.pipelines[True].settings.data_path, self.config_file)

    def resolved_config(self) -> dict[str, Any]:
        """The config with the data folder that was found, so that a stored copy works from any directory."""
        data_config = self.config["DATA_CONFIG"] | {"DATA_PATH": str(self.data_folder())}
        return self.config | {"DATA_CONFIG": data_config}

    def _fade(self) -> Fade | None:
        """The augmentations that end before the run does, and when."""
        hook = self._hooks.disable_augmentation
        if hook is None:
            return None
        num_epochs = int(self.config.get("OPTIMIZATION", {}).get("NUM_EPOCHS", 0))
        return Fade(hook.disable_aug_list, num_epochs - hook.num_last_epochs)
