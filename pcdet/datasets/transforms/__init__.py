"""The steps of the data pipeline: augmentations, which run only in training, and processors, which always do."""

from pcdet.datasets.transforms import (  # noqa: F401  (they register)
    frustum_dropout,
    gt_sampling,
    images,
    object_augmentation,
    processors,
    pyramid_augmentation,
    virtual_discard,
    world_augmentation,
)
