"""From a frame as it is stored to what the model takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from pcdet.config.settings import parse_settings
from pcdet.datasets.scene import Scene
from pcdet.datasets.settings import DataSettings
from pcdet.datasets.source import Source
from pcdet.datasets.transforms.processors import Grid
from pcdet.datasets.transforms.steps import AUGMENTATIONS, PROCESSORS, Step, StepContext
from pcdet.errors import ConfigError
from pcdet.models import Layout
from pcdet.structures.geometry import wrap_angle

_AUGMENTATIONS = "DATA_CONFIG.DATA_AUGMENTOR.AUG_CONFIG_LIST"


class Pipeline:
    """Augments (in training), keeps the classes and features in use, then runs the processors.

    It is built from DATA_CONFIG alone and reads no file, so `layout` is known before any data is.
    """

    def __init__(
        self, data_cfg: Mapping[str, Any], class_names: Sequence[str], training: bool, kind: type[Source] | None = None
    ) -> None:
        from pcdet.compat.template_source import source_class

        self.source_class = kind or source_class(data_cfg.get("DATASET"))
        self.settings: DataSettings = parse_settings(self.source_class.Settings, data_cfg, "DATA_CONFIG")
        self.training = training
        context, augmentor = StepContext(self.settings, tuple(class_names), training), self.settings.data_augmentor
        self._augmentations = [
            (block.get("NAME"), AUGMENTATIONS.build(block, f"{_AUGMENTATIONS}.{position}", context))
            for position, block in enumerate(augmentor.aug_config_list)
            if training and block.get("NAME") not in augmentor.disable_aug_list
        ]
        self._processors = [
            PROCESSORS.build(block, f"DATA_CONFIG.DATA_PROCESSOR.{position}", context)
            for position, block in enumerate(self.settings.data_processor)
        ]
        grids = [step for step in self._processors if isinstance(step, Grid)]
        if len(grids) != 1:
            raise ConfigError(
                f"DATA_CONFIG.DATA_PROCESSOR has {len(grids)} transform_points_to_voxels steps",
                fix="give exactly one; a list replaces its base's list whole",
            )
        features = self.settings.point_feature_encoding
        self._columns = [features.src_feature_list.index(name) for name in features.used_feature_list]
        self.layout = Layout(context.class_names, grids[0].grid, len(self._columns), voxel_caps=grids[0].caps)

    @property
    def _steps(self) -> list[Step]:
        return [*(step for _, step in self._augmentations), *self._processors]

    @property
    def needs_source(self) -> bool:
        return any(type(step).attach is not Step.attach for step in self._steps)

    def attach(self, source: Source) -> None:
        for step in self._steps:
            step.attach(source)

    def __call__(self, scene: Scene, rng: Generator, without: Collection[str] = ()) -> Scene:
        """`without` names augmentations to leave out this time."""
        for name, step in self._augmentations:
            scene = scene if name in without else step(scene, rng)
        scene = scene.keep_boxes(np.isin(scene.names, self.layout.class_names))
        if self.training:
            scene.boxes[:, 6] = wrap_angle(scene.boxes[:, 6])  # in the copy that was just made
        if self._columns != list(range(scene.points.shape[1])):
            scene = scene.replace(points=scene.points.take(self._columns, axis=1))
        for step in self._processors:
            scene = step(scene, rng)
        return scene
