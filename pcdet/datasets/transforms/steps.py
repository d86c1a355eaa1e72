"""What a step of the data pipeline is, and how it is registered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from numpy.random import Generator

from pcdet.config.registry import Registry
from pcdet.datasets.scene import Scene
from pcdet.datasets.settings import DataSettings
from pcdet.datasets.source import Source

StepClass = TypeVar("StepClass", bound=type)


@dataclass(frozen=True)
class StepContext:
    """What a step knows about the pipeline that it is in.

    Attributes:
        data: The whole of DATA_CONFIG, checked.
        class_names: The classes to detect.
        training: Whether the pipeline is for training.
    """

    data: DataSettings
    class_names: tuple[str, ...]
    training: bool


class Step:
    """An augmentation or a processor: a function from a scene to a new scene.

    A subclass declares its config keys in a nested `Settings` class, and implements `__call__`. It is copied to every
    loader worker, and keeps nothing between calls.

    Args:
        settings: The step's block of the config, as an instance of its `Settings`.
        context: The pipeline's `data` settings, its `class_names`, and whether it is `training`.

    Attributes:
        settings: As given.
        context: As given.
        moves_objects: Whether it adds or moves single objects, which camera images would not show.
    """

    moves_objects: ClassVar[bool] = False

    def __init__(self, settings: Any, context: StepContext) -> None:
        self.settings = settings
        self.context = context

    def attach(self, source: Source) -> None:
        """Called once before the first scene. Files are read here, and not in the constructor.

        Args:
            source: The data set that the scenes come from.
        """

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        """Transform one frame.

        Args:
            scene: Leave its arrays as they are. Its methods make new scenes, and keep any extra fields aligned.
            rng: Draw only from this, or resuming a run is not exact.

        Returns:
            The new scene.
        """
        raise NotImplementedError


AUGMENTATIONS: Registry[Step] = Registry("augmentation")
PROCESSORS: Registry[Step] = Registry("processor")


def register_augmentation(name: str | None = None) -> Callable[[StepClass], StepClass]:
    """Register a `Step`, so that an entry of AUG_CONFIG_LIST can name it.

    Args:
        name: The entry's NAME. By default it is the class's name.

    Returns:
        A class decorator.
    """
    return AUGMENTATIONS.register(name)


def register_processor(name: str | None = None) -> Callable[[StepClass], StepClass]:
    """Register a `Step`, so that an entry of DATA_PROCESSOR can name it.

    Args:
        name: The entry's NAME. By default it is the class's name.

    Returns:
        A class decorator.
    """
    return PROCESSORS.register(name)
