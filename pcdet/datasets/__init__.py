"""Data sets, and the way of a frame from the disk to a batch.

A `Source` loads a frame as a `Scene`, a `Pipeline` of `Step`s augments and voxelises it, and `collate` joins scenes
to a batch. Each data set has a folder here, and registers its source when the list below imports it.
"""

from typing import TYPE_CHECKING

from pcdet.compat import lazy_names
from pcdet.datasets import (  # noqa: F401  (they register)
    argoverse2,
    custom,
    kitti,
    nuscenes,
    once,
    town,
    waymo,
)
from pcdet.datasets.label_formats.base import LabelFile as LabelFile
from pcdet.datasets.label_formats.base import LabelFormat as LabelFormat
from pcdet.datasets.label_formats.base import ScanFolder as ScanFolder
from pcdet.datasets.label_formats.base import register_label_format as register_label_format
from pcdet.datasets.loading.collation import collate as collate
from pcdet.datasets.pipeline import Pipeline as Pipeline
from pcdet.datasets.scene import Scene as Scene
from pcdet.datasets.settings import CameraDataSettings as CameraDataSettings
from pcdet.datasets.settings import DataSettings as DataSettings
from pcdet.datasets.source import SOURCES
from pcdet.datasets.source import Source as Source
from pcdet.datasets.source import register_dataset as register_dataset
from pcdet.datasets.transforms import (  # noqa: F401  (they register)
    gt_sampling,
    images,
    object_augmentation,
    processors,
    pyramid_augmentation,
    virtual_discard,
    world_augmentation,
)
from pcdet.datasets.transforms.steps import Step as Step
from pcdet.datasets.transforms.steps import register_augmentation as register_augmentation
from pcdet.datasets.transforms.steps import register_processor as register_processor
from pcdet.io.labels.boxes import Label as Label

if TYPE_CHECKING:
    from pcdet.compat.dataset_template import DatasetTemplate as DatasetTemplate
    from pcdet.compat.dataset_template import build_dataloader as build_dataloader
else:
    __getattr__ = lazy_names(__name__, {"DatasetTemplate": "dataset_template", "build_dataloader": "dataset_template"})

__all__ = SOURCES.classes  # type: ignore[misc]  # a dict, as in OpenPCDet
