"""What a step of the data pipeline is, and how it is registered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.random import Generator

from pcdet.config.registry import Registry
from pcdet.datasets.scene import Scene
from pcdet.datasets.settings import DataSettings
from pcdet.datasets.source import Source

C = TypeVar("C", bound=type)


@dataclass(frozen=True)
class StepContext:
    data: DataSettings
    class_names: tuple[str, ...]
    training: bool


class Step:
    """An augmentation or a processor. It draws only from the generator that it is given."""

    def __init__(self, settings: Any, context: StepContext) -> None:
        self.settings, self.context = settings, context

    def attach(self, source: Source) -> None:
        """Called once before the first scene. Files are read here, not in the constructor."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        raise NotImplementedError


AUGMENTATIONS: Registry[Step] = Registry("augmentation")
PROCESSORS: Registry[Step] = Registry("processor")


def register_augmentation(name: str | None = None) -> Callable[[C], C]:
    """A class decorator: an entry of AUG_CONFIG_LIST can then name the class."""
    return AUGMENTATIONS.register(name)


def register_processor(name: str | None = None) -> Callable[[C], C]:
    """A class decorator: an entry of DATA_PROCESSOR can then name the class."""
    return PROCESSORS.register(name)
