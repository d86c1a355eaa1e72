"""Data sets, augmentation, processing and loading."""

from pcdet.datasets import (  # noqa: F401  (they register)
    custom,
    kitti,
    nuscenes,
    object_augmentation,
    pasting,
    processing,
    pyramid_augmentation,
    virtual_discard,
    world_augmentation,
)
from pcdet.datasets.collate import collate as collate
from pcdet.datasets.dataset import DatasetTemplate as DatasetTemplate
from pcdet.datasets.dataset import build_dataloader as build_dataloader
from pcdet.datasets.pipeline import Pipeline as Pipeline
from pcdet.datasets.scene import Scene as Scene
from pcdet.datasets.source import SOURCES
from pcdet.datasets.steps import Step as Step
from pcdet.datasets.steps import register_augmentation as register_augmentation
from pcdet.datasets.steps import register_processor as register_processor

__all__ = SOURCES.classes  # type: ignore[misc]  # a dict, as in OpenPCDet
