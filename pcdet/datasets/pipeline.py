"""From a frame as it is stored to what the model takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from pcdet.config.settings import parse_settings
from pcdet.console import log
from pcdet.datasets.cameras.loader import CameraLoader, Report
from pcdet.datasets.scene import Scene, has_images
from pcdet.datasets.settings import DataSettings
from pcdet.datasets.source import Source
from pcdet.datasets.transforms.images import ImageNormalisation
from pcdet.datasets.transforms.processors import Grid
from pcdet.datasets.transforms.steps import AUGMENTATIONS, PROCESSORS, Step, StepContext
from pcdet.errors import ConfigError
from pcdet.models import Layout
from pcdet.models.layout import ImageFormat
from pcdet.ops import VoxelGrid
from pcdet.structures.geometry import wrap_angle

_AUGMENTATIONS_KEY = "DATA_CONFIG.DATA_AUGMENTOR.AUG_CONFIG_LIST"
_PROCESSORS_KEY = "DATA_CONFIG.DATA_PROCESSOR"


class Pipeline:
    """Augments a scene (in training), keeps the classes and point features in use, then runs the processors.

    With a CAMERA_CONFIG, it first reads the scene's images and brings them to the model's size.

    It is built from DATA_CONFIG alone and reads no file, so `layout` is known before any data is.

    Args:
        data_cfg: The config's DATA_CONFIG.
        class_names: The classes to detect. Boxes of other classes are dropped after augmentation.
        training: Whether to augment, and to use the processors' settings for training.
        kind: The data set's class, in place of the one that DATASET names.

    Attributes:
        source_class: The data set's class.
        settings: DATA_CONFIG, checked against that class's settings.
        training: As given.
        layout: The shape of the batches, from which a `Detector` is built. Without a voxel step, as for a point-based
            model, its grid is one cell over the whole range.
        camera_loader: What reads the images, or None without a CAMERA_CONFIG.

    Raises:
        ConfigError: If a key is wrong, or there are several voxel steps.
    """

    def __init__(
        self, data_cfg: Mapping[str, Any], class_names: Sequence[str], training: bool, kind: type[Source] | None = None
    ) -> None:
        from pcdet.compat.template_source import source_class

        self.source_class = kind or source_class(data_cfg.get("DATASET"))
        self.settings: DataSettings = parse_settings(self.source_class.Settings, data_cfg, "DATA_CONFIG")
        self.training = training

        context = StepContext(self.settings, tuple(class_names), training)
        self._augmentations = _build_augmentations(context)
        self._processors = _build_processors(context)

        features = self.settings.point_feature_encoding
        self._used_columns = [features.src_feature_list.index(name) for name in features.used_feature_list]
        self.layout = _layout(context, self._processors, channels=len(self._used_columns))

        self.camera_loader = None
        if cameras := self.settings.camera_settings:
            self.camera_loader = CameraLoader(cameras, context)
            images = _image_format(cameras.image.final_dim, self._processors)
            self.layout = self.layout.replace(images=images, lifted_channels=self.camera_loader.lifted_channels)

    @property
    def needs_source(self) -> bool:
        """Whether a step reads from the data set, so that `attach` must be called before the first scene."""
        if self.camera_loader is not None:
            return True
        return any(type(step).attach is not Step.attach for step in self._steps)

    def attach(self, source: Source) -> None:
        """Let each step read what it needs from the data set, as ground-truth sampling does its objects.

        Args:
            source: The frames that this pipeline will be given.
        """
        for step in self._steps:
            step.attach(source)
        if self.camera_loader is None:
            return
        self.camera_loader.attach(source)
        if unseen := [name for name, step in self._augmentations if step.moves_objects]:
            log.warning(
                f"The images do not show the objects that {', '.join(unseen)} adds or moves, so a model that uses them "
                "learns to distrust its cameras.\n  fix: list that under DATA_AUGMENTOR.DISABLE_AUG_LIST"
            )

    def __call__(
        self,
        scene: Scene,
        rng: Generator,
        without: Collection[str] = (),
        *,
        images: bool = True,
        on_missing_image: Report | None = None,
    ) -> Scene:
        """Run every step.

        Args:
            scene: A frame as it is stored, with finite points. It is not changed.
            rng: The only source of randomness.
            without: The names of augmentations to leave out this time.
            images: Whether to read the images, if there is a CAMERA_CONFIG. The points come out the same either way.
            on_missing_image: Is given the error of each camera that cannot be read, which the frame then does without.

        Returns:
            The scene for `collate`.

        Raises:
            ConfigError: If a step loses one of the scene's extra fields, or adds rows to one that has no fill value.
            DataError: If a camera cannot be read, and there is no `on_missing_image`.
        """
        if self.camera_loader is not None:
            [camera_rng] = rng.spawn(1)
            if images:
                scene = self.camera_loader(scene, camera_rng, on_missing_image)

        for name, step in self._augmentations:
            if name not in without:
                scene = _run(step, scene, rng)

        scene = scene.keep_boxes(np.isin(scene.names, self.layout.class_names))
        if self.training:
            scene.boxes[:, 6] = wrap_angle(scene.boxes[:, 6])  # in the copy that was just made
        if self._used_columns != list(range(scene.points.shape[1])):
            scene = scene.replace_values(points=scene.points.take(self._used_columns, axis=1))

        for step in self._processors:
            scene = _run(step, scene, rng)
        return scene

    @property
    def _steps(self) -> list[Step]:
        augmentations = [step for _, step in self._augmentations]
        return augmentations + self._processors


def missing_steps(data_cfg: Mapping[str, Any]) -> list[str]:
    """Say which steps an unchecked DATA_CONFIG names that do not exist, one to a line."""
    augmentor = data_cfg.get("DATA_AUGMENTOR")
    if not isinstance(augmentor, Mapping):
        augmentor = {}
    lists = {
        _AUGMENTATIONS_KEY: (AUGMENTATIONS, augmentor.get("AUG_CONFIG_LIST"), augmentor.get("DISABLE_AUG_LIST")),
        _PROCESSORS_KEY: (PROCESSORS, data_cfg.get("DATA_PROCESSOR"), None),
    }
    problems = []
    for key, (registry, blocks, disabled) in lists.items():
        for position, block in enumerate(blocks if isinstance(blocks, list) else []):
            name = block.get("NAME") if isinstance(block, Mapping) else None
            if name and name not in registry and not (isinstance(disabled, list) and name in disabled):
                problems.append(registry.describe_unknown(name, f"{key}.{position}.NAME"))
    return problems


def _build_augmentations(context: StepContext) -> list[tuple[str, Step]]:
    """The enabled augmentations, each with its NAME."""
    if not context.training:
        return []
    augmentor = context.data.data_augmentor
    augmentations = []
    for position, block in enumerate(augmentor.aug_config_list):
        if block.get("NAME") not in augmentor.disable_aug_list:
            step = AUGMENTATIONS.build(block, f"{_AUGMENTATIONS_KEY}.{position}", context)
            augmentations.append((block["NAME"], step))
    return augmentations


def _build_processors(context: StepContext) -> list[Step]:
    blocks = context.data.data_processor
    return [PROCESSORS.build(block, f"{_PROCESSORS_KEY}.{position}", context) for position, block in enumerate(blocks)]


def _layout(context: StepContext, processors: Sequence[Step], channels: int) -> Layout:
    """The layout of the batches, whose grid is the voxel step's."""
    voxel_steps = [step for step in processors if isinstance(step, Grid)]
    if len(voxel_steps) > 1:
        raise ConfigError(
            f"{_PROCESSORS_KEY} has {len(voxel_steps)} transform_points_to_voxels steps",
            fix="give at most one; a list replaces its base's list whole",
        )
    if voxel_steps:
        return Layout(context.class_names, voxel_steps[0].grid, channels, voxel_caps=voxel_steps[0].caps)

    point_range = context.data.point_cloud_range
    extent = tuple(high - low for low, high in zip(point_range[:3], point_range[3:], strict=True))
    return Layout(context.class_names, VoxelGrid(point_range, voxel_size=extent), channels)


def _image_format(size: tuple[int, int], processors: Sequence[Step]) -> ImageFormat:
    for step in processors:
        if isinstance(step, ImageNormalisation):
            return ImageFormat(size, step.settings.mean, step.settings.std)
    return ImageFormat(size)


def _run(step: Step, scene: Scene, rng: Generator) -> Scene:
    """Run one step, and check that the scene's extra fields came through."""
    result = step(scene, rng)
    lost = result.fields_lost_since(scene)
    if has_images(scene) and not has_images(result):
        lost.append("cameras")
    if lost:
        raise ConfigError(
            f"the step {type(step).__name__} returned a scene without its fields {', '.join(lost)}",
            fix="make the new scene with the methods of the old one, such as `replace` and `keep_points`",
        )
    return result
