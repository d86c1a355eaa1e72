"""Data sets, augmentation, processing and loading."""

from pcdet.datasets import kitti, object_augmentation, pasting, processing, pyramid_augmentation, world_augmentation  # noqa: F401  (they register)
from pcdet.datasets.collate import collate
from pcdet.datasets.pipeline import Pipeline
from pcdet.datasets.scene import Scene
from pcdet.datasets.steps import Step, register_augmentation, register_processor

__all__ = ["Pipeline", "Scene", "Step", "collate", "register_augmentation", "register_processor"]
